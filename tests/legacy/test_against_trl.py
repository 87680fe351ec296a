"""Against numbers and checkpoints that trl 0.11.4 made. `benchmarks/trl_oracle.py` records them."""

import json
from pathlib import Path

import pytest

import text_env
from benchmarks import trl_oracle

FOLDER = Path(__file__).with_name("recorded")
TRL = json.loads((FOLDER / "trl.json").read_bytes())


@pytest.mark.long
def test_greedy_episodes_have_the_same_tokens_and_masks():
    assert trl_oracle.as_lists(trl_oracle.episodes(text_env)) == TRL["episodes"]
    assert trl_oracle.gpt2_episodes(text_env) == TRL["gpt2_episodes"]
    assert sum(0 in mask for _, mask in TRL["episodes"]) >= 3
    assert sum(0 in mask for _, mask in TRL["gpt2_episodes"]) >= 3


@pytest.mark.parametrize("case", trl_oracle.CASES)
def test_a_step_gives_the_same_statistics_and_weights(case):
    ours, theirs = trl_oracle.step(text_env, case), TRL["steps"][case]
    assert ours["keys"] == theirs["keys"]
    assert ours["numbers"] == pytest.approx(theirs["numbers"], rel=1e-4, abs=2e-5)


@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_checkpoint_of_trls_gives_the_same_values_and_survives_our_saving(name, tmp_path, monkeypatch):
    monkeypatch.chdir(FOLDER)  # the adapter names its base by a relative path
    load = text_env.AutoModelForCausalLMWithValueHead.from_pretrained
    assert trl_oracle.outputs(load(name)) == pytest.approx(TRL["checkpoints"][name], abs=1e-5)
    load(name).save_pretrained(tmp_path)
    assert trl_oracle.outputs(load(tmp_path)) == pytest.approx(TRL["checkpoints"][name], abs=1e-5)
