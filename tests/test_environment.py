"""The lock-step API of `TextEnvironment`."""

import copy

import pytest

from tests import tiny
from tests.scripts import Reciting, call
from text_env import TextEnvError, TextEnvironment


def echo(text):
    return text


class Strict(TextEnvironment):
    def generate(self, histories):
        return copy.deepcopy(super().generate(histories))

    def task_end_check(self, history, model_turn=True):
        return False, "enough<response>" in history.text


def test_overridden_stages_may_return_copies_and_end_episodes(gpt2_tokenizer):
    player = Reciting(call("echo", "more"), call("echo", "enough"), call("echo", "too much"))
    environment = Strict(None, gpt2_tokenizer, [echo], lambda texts: [1.0], player=player)
    (history,) = environment.run(["Go."])[-1]
    assert (len(history.segments), history.completed, history.truncated) == (5, True, False)


def test_run_returns_tokens_masks_and_rewards(gpt2_tokenizer):
    def reward_fn(texts, answers):
        return [float(text == answer) for text, answer in zip(texts, answers, strict=True)]

    player = Reciting(call("echo", "hi"), "hi<submit>")
    environment = TextEnvironment(None, gpt2_tokenizer, [echo], reward_fn, "Say: ", player=player)
    queries, responses, masks, rewards, _ = environment.run(["a", "b"], answers=["hi<submit>", "no"])
    assert gpt2_tokenizer.decode(queries[1]) == "Say: b"
    assert gpt2_tokenizer.decode(responses[1][masks[1] == 1]) == "<request><echo>hi<call>hi<submit>"
    assert gpt2_tokenizer.decode(responses[1][masks[1] == 0]) == "hi<response>"
    assert rewards == [1, 0]


@pytest.mark.parametrize(
    ("rewards", "cause"), [([1.0], "1 rewards for 2"), ([1.0, float("nan")], "Reward 1")]
)
def test_run_refuses_too_few_rewards_and_nan(rewards, cause, gpt2_tokenizer):
    environment = TextEnvironment(None, gpt2_tokenizer, reward_fn=lambda texts: rewards, player=Reciting())
    with pytest.raises(TextEnvError, match=cause):
        environment.run(["a", "b"])


def test_run_refuses_a_prompt_longer_than_the_window(gpt2_tokenizer):
    environment = TextEnvironment(tiny.model("gpt2", len(gpt2_tokenizer)), gpt2_tokenizer)
    with pytest.raises(TextEnvError, match="300 tokens leaves no room in the model's context window of 256"):
        environment.run([" word" * 300])


def test_sampling_options_without_do_sample_are_pointed_out(gpt2_tokenizer):
    model, options = (
        tiny.model("gpt2", len(gpt2_tokenizer)),
        {"temperature": 0.5, "top_k": 0, "max_new_tokens": 1},
    )
    environment = TextEnvironment(model, gpt2_tokenizer, [], lambda texts: [0], generation_kwargs=options)
    with pytest.warns(UserWarning, match=r"so it ignores temperature\.$"):
        environment.run(["Go."])
