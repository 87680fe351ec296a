from hypothesis import given, strategies as st

from text_env.models.attention.grouping import group, how_many_fit
from text_env.models.attention.prefix_tree import PrefixTree

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=8)


def prefixes(sequences):
    return {tuple(sequence[:stop]) for sequence in sequences for stop in range(1, len(sequence) + 1)}


@given(SEQUENCES, st.integers(1, 9), st.booleans())
def test_each_distinct_token_is_one_node_that_sees_exactly_its_own_prefix(sequences, chunk, backwards):
    tree = PrefixTree()
    paths = [tree.insert(sequence) for sequence in sequences]
    assert len(tree) == len(prefixes(sequences))
    seen = {}
    for start in sorted(range(0, len(tree), chunk), reverse=backwards):
        rows = tree.visibility(start, min(start + chunk, len(tree)))
        seen.update((node, row.nonzero()[0].tolist()) for node, row in enumerate(rows, start))
    for sequence, path in zip(sequences, paths, strict=True):
        assert [tree.tokens[node] for node in path] == sequence
        assert [tree.positions[node] for node in path] == list(range(len(sequence)))
        assert [seen[node] for node in path] == [path[: stop + 1] for stop in range(len(path))]
        assert tree.insert(sequence) == path


@given(SEQUENCES, st.integers(1, 30), st.booleans(), st.integers(0, 3))
def test_groups_hold_each_sequence_once_and_only_a_lone_one_passes_the_budget(
    sequences, budget, as_tree, growth
):
    groups = group(sequences, budget, as_tree, growth)
    assert sorted(index for members in groups for index in members) == list(range(len(sequences)))
    for members in groups:
        batch = [sequences[index] for index in members]
        tokens = len(prefixes(batch)) if as_tree else len(batch) * max(map(len, batch))
        assert len(batch) == 1 or tokens + growth * len(batch) <= budget


@given(SEQUENCES, SEQUENCES)
def test_remembering_the_last_sequences_changes_no_path(first, second):
    plain, tree = PrefixTree(), PrefixTree()
    for sequences in first, second, [a + b for a, b in zip(first, second, strict=False)]:
        assert tree.insert_all(sequences) == [plain.insert(sequence) for sequence in sequences]


@given(SEQUENCES, st.integers(1, 30), st.integers(0, 3))
def test_as_many_of_the_first_sequences_are_admitted_as_fit_and_at_least_one(sequences, budget, growth):
    counts = range(1, len(sequences) + 1)
    fitting = [count for count in counts if len(prefixes(sequences[:count])) + growth * count <= budget]
    assert how_many_fit(sequences, budget, growth) == max(fitting, default=1)


def test_a_shared_prefix_is_paid_for_once():
    sequences = [[*range(100), last] for last in range(10)]
    assert len(group(sequences, 110, as_tree=True)) == 1
    assert len(group(sequences, 110, as_tree=False)) == 10


@given(SEQUENCES, SEQUENCES, st.sampled_from([1, 30]))
def test_a_nodes_path_is_the_same_whichever_paths_were_asked_for_before(first, second, stretch):
    tree = PrefixTree()
    for sequences in first, second, [a + b for a, b in zip(first, second, strict=False)]:
        paths = tree.insert_all([[token for token in row for _ in range(stretch)] for row in sequences])
        assert [path.tolist() for path in tree.paths([path[-1] for path in paths])] == paths
