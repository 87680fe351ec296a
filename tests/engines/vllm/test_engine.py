"""What the engine needs of a server. With TEXT_ENV_VLLM_URL, these tests run against a real one.

That server needs float32, and the settings in docs/scaling.md for both LoRA and full weights.
"""

import os
from collections import deque
from contextlib import closing

import pytest
import torch
from transformers import AutoTokenizer

import text_env
from tests import chat, programs, tiny
from tests.trainers import trainer_of
from tests.vllm_stand_in import StandIn
from text_env import Task
from text_env.engines.engine import GenerationRequest, SamplingParams
from text_env.engines.local import LocalEngine
from text_env.engines.vllm.server import Server
from text_env.models.policy import Context

PROMPTS = [[500, 600, 700], list(range(1000, 1150)), [900]]
SHORT = {"max_steps": 2, "batch_size": 4, "max_new_tokens": 12, "max_turns": 2, "eval_episodes": 2}
ROWS = [{"question": f"What is {number} doubled?", "answer": 2 * number} for number in range(40)]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The settings that name the server and its model."""
    if url := os.environ.get("TEXT_ENV_VLLM_URL"):
        with closing(Server(url, 10)) as server:
            yield {
                "model_name_or_path": server.base_model()["root"],
                "use_vllm": True,
                "vllm_server_base_url": url,
            }
        return
    folder = tiny.save(
        tmp_path_factory.mktemp("served"), "llama", chat.tokenizer("smollm2"), max_position_embeddings=2048
    )
    with StandIn(folder) as server:
        yield {"model_name_or_path": folder, "use_vllm": True, "vllm_server_base_url": server.url}


@pytest.fixture
def trainer(served, in_tmp, request):
    options = served | {"use_peft": getattr(request, "param", True), "temperature": 0.7}
    with closing(trainer_of(options.pop("model_name_or_path"), **options)) as built:
        yield built


def generate(trainer, *requests):
    return trainer.runner.player.engine.generate(requests)


def replayed(trainer, generation):
    start, ids = len(generation.request.prompt_ids), generation.context
    context, temperature = Context(ids, list(range(start, len(ids)))), generation.request.sampling.temperature
    return trainer.policy.evaluate([context], temperature or 1, 4096)[0].logprobs.tolist()


def test_sampled_log_probabilities_are_the_policys_and_a_seed_repeats(trainer):
    requests = [
        GenerationRequest(prompt, 6, SamplingParams(temperature), (seed,))
        for prompt in PROMPTS
        for temperature, seed in [(0.7, 1), (0.7, 1), (1.0, 2)]
    ]
    generations = generate(trainer, *requests)
    for generation in generations:
        assert generation.logprobs == pytest.approx(replayed(trainer, generation), abs=1e-3)
        assert (len(generation.token_ids), generation.values) == (6, [])
    assert generations[0].token_ids == generations[1].token_ids != generations[2].token_ids


class Forcing:
    """Forces two tokens after the second, and stops after the sixth."""

    stop_strings = ()

    def __init__(self):
        self.forced, self.count = deque([444]), 0

    def should_stop(self, token):
        self.count += 1
        self.forced.extend([555, 666] * (self.count == 2))
        return self.count == 6


def test_turns_end_and_tokens_are_forced_as_with_the_local_engine(trainer):
    greedy, local = SamplingParams(0), LocalEngine(trainer.policy)
    (plain,) = local.generate([GenerationRequest(PROMPTS[1], 5, greedy)])

    def requests():
        return [
            GenerationRequest(PROMPTS[1], 5, greedy),
            GenerationRequest(PROMPTS[1], 50, greedy, eos_ids=frozenset(plain.token_ids[2:3])),
            GenerationRequest(PROMPTS[0], 50, greedy, stop=Forcing()),
            GenerationRequest(PROMPTS[0], 3, greedy, stop=Forcing()),
        ]

    actual, expected = generate(trainer, *requests()), local.generate(requests())
    assert [(g.token_ids, g.forced) for g in actual] == [(g.token_ids, g.forced) for g in expected]
    assert actual[2].forced == {0, 2, 3}


@pytest.mark.parametrize("trainer", [False, True], indirect=True, ids=["all weights", "LoRA"])
def test_new_weights_reach_the_server_and_its_prefix_cache(trainer):
    request = GenerationRequest(PROMPTS[1], 4, SamplingParams(0))
    for _ in range(2):
        (before,) = generate(trainer, request)
        with torch.no_grad():
            for name, weight in trainer.policy.model.named_parameters():
                if weight.requires_grad and "v_proj" in name:
                    weight.add_(0.02 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)))
        trainer.runner.player.engine.set_weights(trainer.policy)
        (after,) = generate(trainer, request)
        assert after.logprobs == pytest.approx(replayed(trainer, after), abs=1e-3)
        assert before.logprobs != pytest.approx(replayed(trainer, before), abs=1e-3)


def double(number: int):
    return 2 * number


def length(completion_ids):
    return [sum(ids) % 7 for ids in completion_ids]


def two_questions(row, llm):
    first = programs.ask(llm, row["question"]).choices[0].message
    return len(
        programs.ask(llm, [programs.user(row["question"]), first, programs.user("Why?")]).id
    ) % 2 + len(first.content or "")


@pytest.mark.long
@pytest.mark.parametrize(
    ("task", "settings"),
    [
        (Task(data=ROWS, tools=[double], reward_funcs=[length]), {"dialect": "request_call"}),
        (Task(data=ROWS, tools=[double], reward_funcs=[length]), {"dialect": "line", "algorithm": "grpo"}),
        (Task(rollout=two_questions, data=ROWS), {"dialect": "line", "kl_coef": 0.1}),
    ],
    ids=["PPO", "GRPO", "program"],
)
def test_a_run_trains_on_what_the_server_sampled(served, in_tmp, task, settings):
    run = text_env.train(task, output_dir="run", **served | SHORT | settings)
    assert [line["replay_gap"] < 1e-3 for line in run.metrics] == [True, True]
    assert [
        {e.policy_version for e in run.episodes(name)} for name in ("before", "step-000002", "after")
    ] == [{0}, {1}, {2}]
    assert not list(in_tmp.rglob(".text-env-*"))
    flags = {"use_vllm": True, "vllm_server_base_url": served["vllm_server_base_url"]}
    result = text_env.evaluate(run, task=task, against="start", **flags)
    assert (result["mean"], result["against"]["mean"]) == (
        run.summary["after"]["mean"],
        run.summary["before"]["mean"],
    )


def test_the_thinking_budget_closes_the_block_in_the_chat_dialect(served, in_tmp):
    tokenizer = AutoTokenizer.from_pretrained(served["model_name_or_path"])
    tokenizer.chat_template = chat.tokenizer("qwen3_5_think").chat_template
    task = Task(data=ROWS, tools=[double], reward_funcs=[length])
    settings = SHORT | {"dialect": "chat", "thinking_token_budget": 2, "max_steps": 1, "eval_episodes": 0}
    run = text_env.train(task, tokenizer=tokenizer, output_dir="run", **served | settings)
    assert run.metrics[0]["replay_gap"] < 1e-3
    segments = [episode.histories[0].segments for episode in run.episodes("step-000001")]
    assert any(
        len(s[1].token_ids) == 2 and s[2].source == "forced" and "</think>" in s[2].text
        for s in segments
        if s[2:]
    )
