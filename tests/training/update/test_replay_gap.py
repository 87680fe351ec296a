"""In bfloat16, `replay_gap` stays quiet about rounding, and still reports a real mismatch."""

from dataclasses import replace

import pytest
import torch

from tests import tiny
from text_env import train
from text_env.models.policy import Policy

pytestmark = pytest.mark.usefixtures("in_tmp")


def alarms(architecture="llama", **settings):
    model = tiny.save("model", architecture, tiny.toy_tokenizer())
    run = train(
        tiny.__file__, model_name_or_path=model, output_dir="run", use_peft=True, max_new_tokens=8, **settings
    )
    return run.metrics, [finding.text for finding in run.findings() if finding.kind == "replay_gap"]


def test_rounding_raises_no_alarm(monkeypatch, capsys):
    states = Policy.states

    def rounded_otherwise(policy, contexts, prefix=None):
        """Some processors round the update exactly as the rollout, so each number is moved by one bit."""
        hidden = states(policy, contexts, prefix)
        return hidden + (torch.nextafter(hidden, torch.ones_like(hidden)) - hidden).detach()

    monkeypatch.setattr(Policy, "states", rounded_otherwise)
    metrics, found = alarms("qwen3_5_text", dtype="bfloat16")
    assert max(line["replay_gap"] for line in metrics) > 1e-3
    assert all(line["replay_gap/mean"] <= line["replay_gap"] for line in metrics)
    assert not found
    assert "replay_gap" not in "".join(capsys.readouterr())


@pytest.mark.parametrize(("dtype", "metric"), [("bfloat16", "replay_gap/mean"), ("float32", "replay_gap")])
def test_an_update_that_loses_a_prompt_token_is_reported(monkeypatch, capsys, dtype, metric):
    states = Policy.states

    def without_first_token(policy, contexts, prefix=None):
        return states(policy, [replace(c, token_ids=[0, *c.token_ids[1:]]) for c in contexts], prefix)

    monkeypatch.setattr(Policy, "states", without_first_token)
    _, (found,) = alarms(dtype=dtype)
    assert found.startswith(f"{metric} reached")
    assert f"{metric} reached" in "".join(capsys.readouterr())
