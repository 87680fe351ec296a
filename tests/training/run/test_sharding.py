"""FSDP2 in two real processes, against one plain process."""

import shutil
from contextlib import chdir

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import resumable, tiny
from tests.training.launching import (
    ROOT,
    as_two_machines,
    assert_same_run,
    assert_same_weights,
    free_port,
    launch,
    results,
)
from tests.training.run import sharded
from text_env import Run, TextEnvError, train

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("sharding")]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    sharded.save_models(folder := tmp_path_factory.mktemp("models"))
    return folder


@pytest.fixture(scope="module")
def one(models, tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("one")):
        sharded.cases(models)
        for prefix, use_peft in ("", False), ("lora-", True):
            settings = sharded.RESUMED | {"model": models / "llama", "use_peft": use_peft}
            train(resumable.task, output_dir=f"{prefix}unbroken", **settings)
            train(resumable.task, output_dir=f"{prefix}from-one", **settings | {"max_steps": 2})
    return folder


@pytest.fixture(scope="module")
def two(models, one, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    for name in "from-one", "lora-from-one":
        shutil.copytree(one / name, folder / name)
    return as_two_machines(folder, "tests.training.run.sharded", models)


@pytest.mark.parametrize("name", [*sharded.CASES, "best-False", "best-True"])
def test_two_sharded_processes_give_the_episodes_and_weights_of_one(one, two, name):
    assert_same_run(Run.open(one / name), Run.open(two / name))


@pytest.mark.parametrize("rank", [0, 1])
def test_each_process_holds_half_of_the_weights_and_of_the_optimiser_state(two, rank):
    assert results(two, rank)["shares"] == [0.5, 0.5]


def test_a_model_that_was_saved_in_several_files_loads_as_a_plain_model(one, two):
    assert len(list((two / "in files/final").glob("model-*.safetensors"))) > 2
    folders = two / "in files/final", one / "experts/final"
    actual, expected = (AutoModelForCausalLM.from_pretrained(folder).state_dict() for folder in folders)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("prefix", ["", "lora-"])
def test_a_plain_checkpoint_resumes_in_shards(one, two, prefix):
    assert_same_weights(one / f"{prefix}unbroken/final", two / f"{prefix}from-one/final", 1e-4)


def test_a_sharded_checkpoint_has_no_pickle_and_resumes_in_one_process(two, tmp_path):
    folder = shutil.copytree(two / "half", tmp_path / "run")
    assert [file.suffix for file in (folder / "checkpoints").glob("*/shards/*")] == [".safetensors"] * 2
    run = train(resumable.task, resume_from_checkpoint=folder, max_steps=4)
    assert_same_weights(two / "unbroken/final", run.final, 1e-5)


@pytest.mark.parametrize("lost", [0, 1])
def test_a_checkpoint_that_lacks_a_shard_is_refused(two, tmp_path, lost):
    folder = shutil.copytree(two / "half", tmp_path / "run")
    sorted((folder / "checkpoints").glob("*/shards/*"))[lost].unlink()
    with pytest.raises(TextEnvError, match="is damaged: a file is missing"):
        train(resumable.task, resume_from_checkpoint=folder, max_steps=4)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("reward", "ZeroDivisionError"),
        ("loss", "a wrong loss"),
        ("signal", "Terminated: 15"),
        ("waiting", "Terminated: 15"),
    ],
)
def test_an_error_or_a_signal_in_one_process_stops_both_with_a_checkpoint(two, name, words):
    assert words in results(two, 0)[name]
    assert words in results(two, 1)[name]
    assert Run.open(two / name).checkpoints == [2]


@pytest.mark.parametrize(("recipe", "limit"), [("one-machine", 1e-4), ("two-machines", 0.05)])
def test_the_cluster_recipes_shard_and_overlap_with_two_servers(two, recipe, limit):
    metrics = Run.open(two / recipe).metrics
    assert [line["sampling/staleness"] for line in metrics] == [0, 1, 1]
    assert metrics[0]["replay_gap"] < limit
    assert min(results(two, rank)["servers"] for rank in (0, 1)) > 30


def test_mixed_precision_gathers_bfloat16_weights_and_saves_float32_ones(two):
    assert results(two)["bfloat16"] == ["torch.bfloat16"]
    run = Run.open(two / "bfloat16")
    assert max(line["replay_gap/mean"] for line in run.metrics) < 0.02
    assert AutoModelForCausalLM.from_pretrained(run.final).dtype == torch.float32


def test_an_adapter_that_needs_the_base_weights_is_refused(two):
    assert "starts from a copy of base weights" in results(two)["dora"]


def test_a_process_that_is_killed_in_a_backward_pass_loses_nothing(two):
    """The run resumes through accelerate's FSDP config, without the flag."""
    assert "Another process of this run has stopped" in (two / "output-0").read_text()
    assert Run.open(two / "killed").checkpoints == [2]
    config = two / "killed/config.yaml"
    config.write_text(config.read_text().replace("fsdp: true", "fsdp: false"))
    launcher = ["accelerate.commands.launch", "--config_file", ROOT / "configs/accelerate-fsdp.yaml"]
    launcher += ["--num_processes", 2, "--mixed_precision", "no", "--main_process_port", free_port()]
    ((status, output),) = launch(
        two, [*launcher, ROOT / "ppo_train.py", "--resume_from_checkpoint", "killed"]
    )
    assert status == 0, output[-5000:]
    assert "FSDP2" in output
    assert resumable.contents(two / "killed") == resumable.contents(two / "unbroken")


@pytest.mark.parametrize(
    ("variable", "value"), [("FSDP_OFFLOAD_PARAMS", "true"), ("FSDP_SHARDING_STRATEGY", "HYBRID_SHARD")]
)
def test_an_fsdp_option_of_accelerate_that_cannot_be_met_is_refused(monkeypatch, variable, value):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setenv(variable, value)
    with pytest.raises(TextEnvError, match=variable.lower()):
        train(tiny.task)
