"""Reward functions in the form of TRL's."""

import asyncio
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from trl import rewards

from tests import chat
from tests.dialects.templates.families import source_of, tokenizer_with
from tests.scripts import play_problems, scripted
from text_env import Call, Problem, Task, TextEnvError, check, train
from text_env.cli.main import main
from text_env.config.settings import TrainSettings
from text_env.dialects.dialect import ParsedTurn

pytestmark = pytest.mark.usefixtures("in_tmp")
ROWS = [{"prompt": f"Say {n}.", "target": n} for n in range(4)]
CHATS = [{"prompt": [{"role": "user", "content": row["prompt"]}], "target": row["target"]} for row in ROWS]


def answering(text):
    def policy(_question):
        return text
        yield

    return policy


def play(rows=ROWS, policy=None, tokenizer=None, settings=None, **options):
    task, problems = Task(data=rows, **options), [Problem("train", index) for index in range(len(rows))]
    return play_problems(task, scripted(policy or answering("2"), tokenizer), problems, **settings or {})


def double(number: int) -> int:
    """Double a number."""
    return 2 * number


def test_a_function_gets_the_whole_batch_with_the_other_columns():
    calls = []

    def match(completions, target, **kwargs):
        calls.append(kwargs | {"completions": completions})
        return [float(text == str(number)) for text, number in zip(completions, target, strict=True)]

    one_by_one = {"settings": TrainSettings.from_flat({"rollout_batch_size": 1})}
    episodes = play(Dataset.from_list(ROWS), reward_funcs=[match], settings=one_by_one)
    assert [episode.components for episode in episodes] == [{"match": value} for value in (0, 0, 1, 0)]
    (call,) = calls
    assert (call["prompts"], call["completions"]) == ([row["prompt"] for row in ROWS], ["2"] * 4)
    assert call["completion_ids"] == [e.model_segments[0].token_ids for e in episodes]


def test_a_conversation_is_completed_with_messages_in_trls_form():
    def policy(_question):
        return f"It is {(yield Call('double', {'number': 4}))}."

    seen = []
    function = lambda prompts, completions: seen.extend([prompts[0], completions[0]]) or [0] * 4  # noqa: E731
    play(CHATS, policy, chat.tokenizer("qwen2_5"), {"dialect": "chat"}, tools=[double], reward_funcs=function)
    call = {"type": "function", "function": {"name": "double", "arguments": {"number": 4}}}
    assert seen == [
        CHATS[0]["prompt"],
        [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "name": "double", "content": "8"},
            {"role": "assistant", "content": "It is 8."},
        ],
    ]


@pytest.mark.parametrize(
    ("name", "rows", "tools", "expected"),
    [
        ("qwen3", CHATS, [double], {"content": "42", "reasoning_content": "Hm."}),
        ("qwen3", CHATS, [], {"content": "<think>\nHm.\n</think>\n\n42"}),
        ("gemma4", CHATS, [double], {"content": "42", "reasoning_content": "Hm."}),
        ("gptoss", CHATS, [], {"content": "42", "reasoning_content": "Hm."}),
        ("gptoss", ROWS, [], "42"),
    ],
)
def test_an_answer_has_no_special_tokens_and_with_tools_no_thinking(name, rows, tools, expected):
    def policy(_question):
        yield ParsedTurn(answer="42", thought="Hm.")

    seen = []
    function = lambda completions: seen.extend(completions) or [0] * 4  # noqa: E731
    play(
        rows, policy, tokenizer_with(source_of(name)), {"dialect": "chat"}, tools=tools, reward_funcs=function
    )
    assert seen[0] == (expected if rows is ROWS else [{"role": "assistant"} | expected])


def test_rewards_are_weighted_and_none_does_not_apply():
    def even(target):
        return [None if number % 2 else 1.0 for number in target]

    async def large(target):
        await asyncio.sleep(0)
        return [number if number > 1 else None for number in target]

    episodes = play(reward_funcs=[even, large], reward_weights=[0.5, 2])
    assert [episode.score for episode in episodes] == [0.5, None, 4.5, 6]
    assert episodes[2].metrics == {"even": 1, "large": 2}
    assert "returned None" in episodes[1].unscored


def test_async_functions_run_concurrently():
    ready = asyncio.Event()

    async def waiting(target):
        await asyncio.wait_for(ready.wait(), 10)
        return target

    async def releasing(target):
        ready.set()
        return target

    assert play(reward_funcs=[waiting, releasing])[3].score == 6


@pytest.mark.parametrize("kind", [np.array, torch.tensor, tuple, iter])
def test_any_sequence_of_numbers_is_a_result(kind):
    assert [e.score for e in play(reward_funcs=lambda target: kind(target))] == [0, 1, 2, 3]


def test_functions_of_one_name_are_logged_apart_and_cannot_change_each_others_batch():
    def popping(target, factor):
        return [factor * target.pop(0) for _ in range(4)]

    episode = play(reward_funcs=[partial(popping, factor=1), partial(popping, factor=2)])[3]
    assert episode.components == {"popping": 3, "popping_2": 6}


def test_trls_own_reward_functions_give_their_own_results():
    text = "<think>\nhalf half half half\n</think>\n\\boxed{\\frac{1}{2}}"
    solutions = ["$0.5$", "$\\frac{1}{3}$", "no maths here"]
    rows = [row | {"solution": solution} for row, solution in zip(CHATS, solutions, strict=False)]
    functions = [
        rewards.accuracy_reward,
        rewards.reasoning_accuracy_reward,
        rewards.think_format_reward,
        rewards.get_cosine_scaled_reward(50),
        rewards.get_repetition_penalty_reward(2),
        rewards.get_soft_overlong_punishment(30, 20),
    ]

    def policy(_question):
        yield f"{text}<|im_end|>"

    episodes = play(rows, policy, chat.tokenizer("qwen2_5"), {"dialect": "chat"}, reward_funcs=functions)
    batch = {
        "completions": [[{"role": "assistant", "content": text}]] * 3,
        "solution": solutions,
        "completion_ids": [episode.model_segments[0].token_ids for episode in episodes],
    }
    columns = [function(**batch) for function in functions]
    assert columns[0] == [1, 0, None]
    assert all(column[0] for column in columns)
    for episode, *expected in zip(episodes, *columns, strict=True):
        assert list(episode.components.values()) == [value for value in expected if value is not None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward_funcs": [lambda episode, row: 1]}, "missing a required argument: 'episode'"),
        ({"reward_funcs": [lambda completions, answer: []]}, "'answer'.* target"),
        ({"reward_funcs": ["some/reward-model"]}, "must be functions"),
        ({"reward_funcs": [lambda target: target], "reward_weights": [1, 2]}, "one number for each of the 1"),
        ({"reward_funcs": [lambda target: target[:2]]}, "2 rewards for 4 completions"),
        ({"reward_funcs": [lambda target: 1.0]}, "must return a list"),
        ({"reward_funcs": [lambda target: [float("nan")] * 4]}, "nan"),
        ({"reward_funcs": [lambda target: 1 / 0]}, "ZeroDivisionError"),
    ],
)
def test_a_faulty_function_is_named(options, message):
    with pytest.raises(TextEnvError, match=message):
        play(**options)


TASK_FILE = """
from text_env import Task

def rank(completions, trainer_state):
    ranks = [sorted(completions).index(text) for text in completions]
    return [number + trainer_state.global_step / trainer_state.max_steps for number in ranks]

task = Task(data="rows.jsonl", reward_funcs=[rank])
"""


def test_a_reward_that_depends_on_the_batch_and_the_step_is_logged_and_replayed(text_model):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    Path("mine.py").write_text(TASK_FILE)
    settings = {"max_steps": 2, "batch_size": 4, "max_new_tokens": 3, "eval_episodes": 2}
    run = train("mine.py", model_name_or_path=text_model, **settings)
    assert [line["components/rank"] for line in run.metrics] == [1.5, 2.0]
    assert main(["replay", str(run.path)]) == 0
    assert not [result for result in check("mine.py") if result.status == "error"]
