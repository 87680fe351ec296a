"""`make gpu-check` passes at its tiny size, and fails when training has a fault."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from peft.tuners.lora import LoraLayer

from benchmarks.gpu_check import __main__ as command, families, learning
from benchmarks.gpu_check.checks import run_check
from benchmarks.gpu_check.plan import CHECKS
from benchmarks.gpu_check.results import Result
from benchmarks.gpu_check.worker import Worker, WorkerError
from text_env.models.attention.backends.masked_cache import MaskedCacheAttention
from text_env.models.loading.source import ModelSource
from text_env.models.policy import Policy
from text_env.training.trainer import Trainer

ROOT = Path(__file__).parents[2]


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")
def test_every_check_passes_with_a_given_python_and_no_downloads(tmp_path):
    done = subprocess.run(
        ["make", "gpu-check", f"PYTHON={sys.executable}", "ARGS=--tiny"],
        cwd=ROOT,
        env=os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"^(\S+) \(tiny\): passed", done.stdout, re.M) == command.NAMES
    assert len(re.findall(r"text-env: [\d,]+ tokens/s .* peak memory [\d.]+ GB", done.stdout)) == len(CHECKS)
    against = [name for check in CHECKS.values() for name in check.against]
    assert done.stdout.count("times as fast") == against.count("generate") + 2 * against.count("trl")
    assert done.stdout.count("times the floor") == against.count("floor")


@pytest.mark.long
def test_a_model_that_does_not_learn_fails_the_learning_check():
    assert learning.run_check("cpu", learning_rate=1e-9).status == "FAILED"


def after(patch, owner, name, change):
    """Make a method call `change(self, result)` before it returns."""
    method = getattr(owner, name)

    def changed(self, *arguments, **options):
        result = method(self, *arguments, **options)
        change(self, result)
        return result

    patch.setattr(owner, name, changed)


def shift_sampled_logprobs(patch):
    def shifted(self, episodes, learn=Trainer.learn):
        segment = episodes[0].model_segments[-1]
        segment.logprobs[-1] -= 1
        return learn(self, episodes)

    patch.setattr(Trainer, "learn", shifted)


def load_other_weights(patch):
    after(patch, ModelSource, "load", lambda _, model: model.model.norm.weight.data.mul_(2))


def scramble_one_gradient(patch):
    def scramble(policy, _):
        layer = next(module for module in policy.modules() if isinstance(module, LoraLayer))
        layer.lora_B["default"].weight.register_hook(lambda gradient: gradient.roll(1, 0))

    after(patch, Policy, "__init__", scramble)


def freeze_the_critic(patch):
    after(patch, Trainer, "__init__", lambda trainer, _: trainer.policy.value_head.requires_grad_(False))


def forget_the_optimiser(patch):
    after(patch, Trainer, "restore", lambda trainer, _: trainer.optimizer.state.clear())


def fall_back_to_the_padded_path(patch):
    patch.setattr(Policy, "__init__", lambda self, model, *_, init=Policy.__init__: init(self, model, False))


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "name", "failure"),
    [
        (shift_sampled_logprobs, "1.7b-ppo-float32", "replay_gap"),
        (load_other_weights, "1.7b-ppo-float32", "gap to a plain forward pass"),
        (scramble_one_gradient, "1.7b-ppo-float32", "gradient not followed"),
        (freeze_the_critic, "1.7b-ppo-float32", "weights did not move"),
        (forget_the_optimiser, "1.7b-resume", "resumed adapter"),
        (fall_back_to_the_padded_path, "1.7b-ppo-float32", "did not take the fast path"),
    ],
)
def test_a_fault_in_training_fails_the_check_that_looks_for_it(fault, name, failure, monkeypatch, tmp_path):
    fault(monkeypatch)
    threads = torch.get_num_threads()
    result = run_check(CHECKS[name].at_tiny_size(), "cpu", tmp_path)
    torch.set_num_threads(threads)
    assert not result.has_raised, result.describe()
    assert failure in result.failures[0]


def test_a_measurement_that_is_not_a_number_fails():
    (result := Result()).require_at_most("gap", float("nan"), 1)
    assert result.status == "FAILED"


def test_a_failed_check_sets_the_exit_status_and_later_checks_still_run(monkeypatch, capsys):
    def call(self, function, *arguments):
        if function.endswith("describe_machine"):
            return "cuda", "A GPU"
        if arguments[0].algorithm == "grpo":
            raise WorkerError("Its process ended.")
        return Result(lines=[arguments[0].shape.name])

    monkeypatch.setattr(Worker, "call", call)
    assert command.main(["--checks", "8b", "1.7b-resume"]) == 1
    assert re.search(r"8b: FAILED.*ended.*1.7b-resume: passed.* 1.7B\n", capsys.readouterr().out, re.S)


def test_missing_libraries_are_named_together(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "peft", None)
    monkeypatch.setitem(sys.modules, "pydantic", None)
    assert command.main([]) == 1
    assert "lacks peft, pydantic." in capsys.readouterr().out


def test_a_worker_that_dies_or_hangs_is_reported_and_replaced():
    with closing(Worker(timeout=60)) as worker:
        with pytest.raises(WorkerError, match="exit status 3"):
            worker.call("os:_exit", 3)
        assert worker.call("math:sqrt", 4) == 2
    with closing(Worker(timeout=0.1)) as worker, pytest.raises(WorkerError, match="did not finish"):
        worker.call("time:sleep", 60)


def test_a_window_that_is_one_token_too_wide_fails_the_families_check_in_both_types(monkeypatch):
    attention, mask = MaskedCacheAttention, MaskedCacheAttention._mask
    monkeypatch.setattr(
        attention, "_mask", lambda self, window, slots: mask(self, window and window + 1, slots)
    )
    after(
        monkeypatch, families.LocalEngine, "__init__", lambda engine, _: setattr(engine, "run_ahead_steps", 8)
    )
    assert len(families.run_check("cpu", ["qwen3"]).failures) == 2
