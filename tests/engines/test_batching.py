import math

from hypothesis import given, strategies as st

from text_env.engines.batching import BatchScheduler, Sample, next_batch
from text_env.engines.engine import GenerationRequest

ROWS = st.lists(st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=8), st.integers(0, 4)), min_size=1)


@given(ROWS, st.integers(1, 40), st.booleans())
def test_a_batch_has_the_oldest_context_and_each_later_one_that_still_fits(rows, budget, as_tree):
    contexts, growths = map(list, zip(*rows, strict=True))

    def cost(batch):
        members = [contexts[index] for index in batch]
        nodes = {tuple(context[:stop]) for context in members for stop in range(1, len(context) + 1)}
        tokens = len(nodes) if as_tree else len(members) * max(map(len, members))
        return tokens + sum(growths[index] for index in batch)

    expected = [0]
    for index in range(1, len(rows)):
        expected += [index] * (cost([*expected, index]) <= budget)
    assert sorted(next_batch(contexts, growths, budget, as_tree)) == expected


def scheduler_with(*prompts, cache_tokens=1000, **options):
    scheduler = BatchScheduler(cache_tokens, as_tree=True, **options)
    for prompt in prompts:
        scheduler.add(GenerationRequest(prompt, max_new_tokens=3))
    return scheduler


def prefill(scheduler, token=9):
    contexts, _ = scheduler.start(scheduler.new_batch(cached_tokens=0), reach=len)
    scheduler.accept(lambda rows: [(row, Sample(token, 0.0, 0.0)) for row in rows])
    return contexts


def test_contexts_with_other_length_limits_never_share_a_batch_and_the_short_ones_go_first():
    scheduler = scheduler_with([1] * 5, [2] * 4, [3], length_limit=lambda n: 4 if n <= 4 else math.inf)
    assert prefill(scheduler) == [[2] * 4, [3]]
    assert prefill(scheduler) == [[3, 9]]  # The other one has outgrown its limit.
    assert [row.length for row in scheduler.waiting] == [5, 5]


def test_a_row_that_does_not_fit_waits_until_an_older_one_has_finished():
    scheduler = scheduler_with([1] * 5, [2] * 5, cache_tokens=10)
    assert prefill(scheduler) == [[1] * 5]
    assert scheduler.new_batch(cached_tokens=5) == []
    assert scheduler.next_chains() == ([0], [[9]])
    (finished,) = scheduler.accept_ahead([[Sample(7, 0.0, 0.0)] * 4])
    assert (finished.token_ids, prefill(scheduler)) == ([9, 7, 7], [[2] * 5])
