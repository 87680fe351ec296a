import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.scripts import play_seeded
from text_env import Outcome, Simulation, Task, TextEnvironment, TextHistory, tool
from text_env.algorithms.actions import contexts_of
from text_env.engines import batching
from text_env.engines.engine import GenerationRequest, SamplingParams
from text_env.engines.local import LocalEngine
from text_env.models.decoding import tree_decoder
from text_env.models.policy import Policy
from text_env.models.versions import cache_keyword
from text_env.records.episode import Problem
from text_env.rollout.players.model import ModelPlayer

# Many ways to call, so that a random model plays several turns. `ab` is also `a` and `b`.
CALLS = [f"<request><{name}>{query}<call>" for name in ("look", "wipe") for query in "abc"]
TOKENIZER = tiny.tokenizer_of(["?", "<eos>", "<response>", "ab", *"abcdefgh", *CALLS])


class Maze(Simulation):
    def start(self, seed):
        self.seed = seed
        return "abcdefgh"[seed % 8 :] * (1 + seed % 3)

    @tool
    def look(self, where):
        return where * (self.seed % 5)

    @tool
    def wipe(self, where):
        return Outcome(new_context=where + "h")


def player_of(policy, sampling, max_new_tokens, eos_ids=(), **options):
    return ModelPlayer(LocalEngine(policy, **options), TOKENIZER, sampling, max_new_tokens, eos_ids)


def rollout(policy, seeds=range(12), sampling=SamplingParams(), max_length=None, **options):  # noqa: B008
    player = player_of(policy, sampling, max_new_tokens=7, eos_ids=[1], **options)
    task, problems = Task(simulation=Maze, prompt="hgfedc"), [Problem("train", s) for s in seeds]
    return play_seeded(task, player, problems, seeds, max_turns=5, max_length=max_length)


def policy_of(architecture, fast_path=True, **options):
    policy = Policy(tiny.model(architecture, len(TOKENIZER), **options), fast_path)
    torch.nn.init.normal_(policy.value_head.weight)
    return policy


def tokens(episodes):
    return [[history.token_ids for history in episode.histories] for episode in episodes]


def count_tokens(policy):
    fed = []
    policy.model.get_input_embeddings().register_forward_hook(
        lambda _, args, out: fed.append(args[0].numel())
    )
    return fed


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.parametrize("fast_path", [True, False])
def test_every_greedy_turn_equals_generate(architecture, fast_path):
    policy = policy_of(architecture, fast_path)
    player = player_of(policy, SamplingParams(0), max_new_tokens=6)
    environment = TextEnvironment(tokenizer=TOKENIZER, player=player)
    environment.call_token = "never"
    histories = [
        TextHistory("-", [4, 5, 6, 7, 8, *tail]) for tail in ([], [9], [9, 3, 11, 2, 6], [], [10] * 9)
    ]
    with player.session():
        for turn in range(3):
            environment.generate(histories)
            for row, history in enumerate(histories):
                *before, written = (segment.token_ids for segment in history.segments)
                context = torch.tensor([[token for part in before for token in part]])
                mask = torch.ones_like(context)
                expected = policy.model.generate(
                    context, attention_mask=mask, do_sample=False, max_new_tokens=6
                )
                assert written == expected[0, context.shape[1] :].tolist()
                history.append_segment("-", [2 + turn] * (row + 1))
            del histories[0]


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.parametrize("fast_path", [True, False])
def test_the_update_replays_the_samplers_logprobs_and_values(architecture, fast_path):
    policy = policy_of(architecture, fast_path).train()  # GPT-2 has dropout, which sampling must turn off
    episodes = rollout(policy, sampling=SamplingParams(temperature=1.7, top_k=12, top_p=0.95))
    assert max(len(episode.histories) for episode in episodes) > 1
    scores = policy([context for episode in episodes for context in contexts_of(episode)], temperature=1.7)
    for name in ("logprobs", "values"):
        sampled = [x for episode in episodes for s in episode.model_segments for x in getattr(s, name)]
        torch.testing.assert_close(getattr(scores, name), torch.tensor(sampled), atol=2e-4, rtol=0)


def test_sampled_ids_are_never_tokenised_again():
    segments = [s for episode in rollout(policy_of("llama"), range(200)) for s in episode.model_segments]
    assert any(TOKENIZER.encode(segment.text) != segment.token_ids for segment in segments)
    assert all(TOKENIZER.decode(segment.token_ids) == segment.text for segment in segments)


def test_path_cache_size_and_batch_change_no_episode(monkeypatch):
    def double(fast_path=True):
        return Policy(tiny.model("gpt2", len(TOKENIZER)).double(), fast_path)

    together = tokens(rollout(double()))
    assert together != tokens(rollout(double(), range(120, 132)))  # the same problems, other sampling seeds
    assert together == tokens(rollout(double(fast_path=False)))
    assert together == [tokens(rollout(double(), [seed]))[0] for seed in range(12)]
    monkeypatch.setattr(tree_decoder, "_PREFILL_TOKENS", 5)
    for budget in (1, 60, 150):
        assert together == tokens(rollout(double(), cache_tokens=budget))
        assert together == tokens(rollout(double(fast_path=False), cache_tokens=budget))


def test_the_fast_path_feeds_each_distinct_token_once():
    policy = policy_of("llama")
    fed = count_tokens(policy)
    contexts = [context for episode in rollout(policy) for context in contexts_of(episode)]
    distinct = {tuple(c.inputs[:stop]) for c in contexts for stop in range(1, len(c.inputs) + 1)}
    # A context reset may return to a context that was dropped from the cache in between.
    assert len(distinct) <= sum(fed) <= 1.1 * len(distinct) < sum(len(c.inputs) for c in contexts)


def test_the_cache_stays_within_its_budget():
    policy, sizes = policy_of("llama"), []
    policy.model.register_forward_hook(
        lambda _, args, kwargs, out: sizes.append(kwargs[cache_keyword(policy.model)].get_seq_length()),
        with_kwargs=True,
    )
    rollout(policy, range(40), cache_tokens=100)
    assert 50 < max(sizes) <= 100


class Talk(Simulation):
    def start(self, seed):
        return "abcdefgh"[seed]

    def after_turn(self, turn):
        return "cdef"


@pytest.mark.parametrize(("cache_tokens", "most"), [(None, 1), (500, 2)])
def test_long_episodes_are_not_read_anew_at_every_turn_even_where_they_outgrow_the_cache(cache_tokens, most):
    policy = policy_of("llama")
    player = player_of(policy, SamplingParams(), 1, cache_tokens=cache_tokens)
    fed, problems = count_tokens(policy), [Problem("train", seed) for seed in range(8)]
    episodes = play_seeded(Task(simulation=Talk, prompt=""), player, problems, range(8), max_turns=30)
    assert [(len(episode.turns), episode.end) for episode in episodes] == [(30, "max_turns")] * 8
    total = sum(len(context.inputs) for episode in episodes for context in contexts_of(episode))
    assert 2 * 500 < total <= sum(fed) <= most * total


def test_no_cache_outlives_the_weights_that_made_it():
    policy = policy_of("llama")
    environment = TextEnvironment(tokenizer=TOKENIZER, player=player_of(policy, SamplingParams(0), 1))

    def first_logprob():
        return environment.generate([TextHistory("-", [4, 5, 6])])[0].segments[1].logprobs

    before = first_logprob()
    policy.model.model.norm.weight.data *= 2
    assert first_logprob() != before


@pytest.mark.parametrize("fast_path", [True, False])
def test_episodes_end_at_eos_a_turns_limit_or_the_window_and_never_write_past_it(fast_path):
    episodes = rollout(policy_of("gpt2", fast_path, n_positions=32), range(100))
    assert {"eos", "max_new_tokens", "max_length", "max_turns"} <= {episode.end for episode in episodes}
    assert max(context.actions[-1] for episode in episodes for context in contexts_of(episode)) == 31
    assert all(1 not in s.token_ids[:-1] for episode in episodes for s in episode.model_segments)


@pytest.mark.slow
def test_a_pretrained_model_matches_generate_through_run(gpt2_tokenizer):
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    environment = TextEnvironment(
        model, gpt2_tokenizer, [], lambda texts: [0] * len(texts), "Once upon a time"
    )
    queries, responses, *_ = environment.run([" there was", ", in a land far away, a"])
    for query, response in zip(queries, responses, strict=True):
        assert model.generate(query[None], max_new_tokens=20)[0, len(query) :].tolist() == response.tolist()


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_request_that_joins_a_running_batch_gets_the_tokens_that_it_would_get_alone(fast_path):
    engine = LocalEngine(Policy(tiny.model("llama").double(), fast_path))
    requests = [GenerationRequest([3, 4, 5 + n] * (n + 1), 8, SamplingParams(1 + n), (n,)) for n in range(4)]
    finished = []
    with engine.session():
        for request in requests:
            engine.add(request)
            finished += engine.step() + engine.step()
        while len(finished) < len(requests):
            finished += engine.step()
    for generation in finished:
        (alone,) = engine.generate([generation.request])
        assert generation.token_ids == alone.token_ids
        assert generation.logprobs == pytest.approx(alone.logprobs, abs=1e-6)


def test_a_context_that_is_waiting_for_its_tool_stays_in_the_cache():
    def tokens_fed(keep_cached):
        engine = LocalEngine(policy := policy_of("llama"))
        with engine.session():
            engine.generate([GenerationRequest([4] * 30, 1)])
            engine.add(GenerationRequest([5] * 9, 1))
            engine.step(keep_cached)
            fed = count_tokens(policy)
            engine.generate([GenerationRequest([4] * 30 + [6, 7], 1)])
        return sum(fed)

    assert (tokens_fed([[4] * 30]), tokens_fed([])) == (2, 32)


def test_an_engine_takes_new_weights():
    engine, other = LocalEngine(policy_of("llama")), policy_of("gpt2")
    request = GenerationRequest([4, 5, 6], 4)
    before = engine.generate([request])
    engine.set_weights(other)
    assert before != engine.generate([request]) == LocalEngine(other).generate([request])


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_token_limit_that_no_turn_reaches_changes_no_batch(fast_path):
    def passes(max_new_tokens):
        policy = policy_of("llama", fast_path)
        player = player_of(policy, SamplingParams(), max_new_tokens, range(8), cache_tokens=2000)
        fed, problems = count_tokens(policy), [Problem("train", seed) for seed in range(16)]
        task = Task(simulation=Maze, prompt="hgfedc")
        return tokens(play_seeded(task, player, problems, range(16), max_turns=3)), fed

    assert passes(64) == passes(1000)


@pytest.mark.parametrize(("fast_path", "run_ahead_steps"), [(True, 1), (True, 4), (False, 1)])
def test_rows_that_outgrow_the_cache_pause_and_get_the_same_tokens(fast_path, run_ahead_steps, monkeypatch):
    monkeypatch.setattr(batching, "_HEADROOM_TOKENS", 8)
    policy = Policy(tiny.model("llama").double(), fast_path)
    requests = [GenerationRequest([n] * 4, 20 + 4 * n, seed=(n,)) for n in range(10)]
    expected = [generation.token_ids for generation in LocalEngine(policy).generate(requests)]
    engine, fed, sizes = LocalEngine(policy, cache_tokens=150), count_tokens(policy), []
    engine.run_ahead_steps = run_ahead_steps
    policy.model.register_forward_hook(lambda *_: sizes.append(engine._decoder.cached_tokens))
    assert [generation.token_ids for generation in engine.generate(requests)] == expected
    assert fed[0] == 10 * 4  # All rows start together.
    assert 120 < max(sizes) <= 150
    if run_ahead_steps == 1:  # Running ahead feeds unused rows too.
        total = sum(4 + len(token_ids) - 1 for token_ids in expected)
        assert total < sum(fed) < 1.6 * total


def test_episodes_are_admitted_by_the_length_that_turns_have_had_in_this_session():
    engine, prompts = LocalEngine(policy_of("llama"), cache_tokens=1000), [[n] * 6 for n in range(20)]
    with engine.session():
        assert engine.how_many_fit(prompts, 1000) == 1000 // (6 + 64)
        engine.generate([GenerationRequest([4], 30)])
        assert engine.how_many_fit(prompts, 1000) == 1000 // (6 + 30 + 64)
        assert engine.how_many_fit(prompts, 10) == 20
    assert engine.how_many_fit(prompts, 1000) == 1000 // (6 + 64)


@pytest.mark.parametrize(("architecture", "fast_path"), [("llama", True), ("llama", False), ("mamba", False)])
@pytest.mark.parametrize(("prompt_length", "max_new_tokens"), [(4, 60), (150, 1)])
def test_among_clients_a_short_request_overtakes_a_long_reply_or_a_long_prompt(
    architecture, fast_path, prompt_length, max_new_tokens, monkeypatch
):
    monkeypatch.setattr(tree_decoder, "_PREFILL_TOKENS", 16)
    engine = LocalEngine(Policy(tiny.model(architecture).double(), fast_path), cache_tokens=20)
    long = GenerationRequest([n % 37 for n in range(prompt_length)], max_new_tokens)
    short, finished = GenerationRequest([7, 8], 3), []
    expected = [generation.token_ids for generation in engine.generate([short, long])]
    engine.serves_clients = True
    with engine.session():
        engine.add(long)
        finished += engine.step()
        engine.add(short)
        while len(finished) < 2:
            finished += engine.step()
    assert [generation.token_ids for generation in finished] == expected


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_cancelled_request_takes_no_more_passes(fast_path):
    engine = LocalEngine(policy := policy_of("llama", fast_path))
    cancelled, kept = GenerationRequest([4, 5], 9), GenerationRequest([6, 7], 4)
    with engine.session():
        engine.add(cancelled)
        engine.add(kept)
        engine.step()
        engine.cancel(cancelled)
        fed = count_tokens(policy)
        (generation,) = engine.step() + engine.step() + engine.step()
    assert fed == [1, 1, 1]
    assert generation.token_ids == engine.generate([kept])[0].token_ids
