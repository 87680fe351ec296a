"""Runs one check: it trains with `text_env.train`, and inspects the run folder."""

import gc
import io
import math
import shutil
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from text_env import Episode, Run, TextEnvError, train
from text_env.models.machine import peak_memory
from text_env.runs.entries import step_name
from text_env.training.run.checkpoints import VALUE_HEAD_FILE

from .baseline import Baseline, without_cudnn_attention
from .floor import compared_with_floor
from .plan import GROUP, LEARNING_RATE, STEPS, Check
from .results import Result, Speed
from .workload import saved_model, task_of

# These limit a difference between two log-probabilities. Only rounding may cause it.
GAP_LIMITS = {"bfloat16": 0.4, "float32": 2e-3}
# These limit the share of a gradient that an update does not follow. An unrelated update gives about 0.5.
GRADIENT_LIMITS = {"bfloat16": 0.1, "float32": 1e-3}
# This is a share of the last step's change in the weights. A GPU's backward pass does not repeat exactly.
RESUME_LIMIT = 0.2
# Rounding can send a token to other experts, so only the mean gap of such a model has a limit.
MEAN_GAP_LIMIT = 0.1
_CUDA_BYTES = 2**29  # This is what CUDA takes of a card, beside torch's allocations.


def describe_machine() -> tuple[str, str]:
    """Return the device that the checks use, and a line about it and the libraries."""
    libraries = ", ".join(
        f"{name} {version(name)}" for name in ("torch", "transformers", "accelerate", "peft")
    )
    if torch.cuda.is_available():
        return "cuda", f"{torch.cuda.get_device_name()}; {libraries}"
    return "cpu", f"CPU; {libraries}"


def run_check(check: Check, device: str, folder: Path) -> Result:
    """`folder` keeps the models from check to check. An exception becomes a failure."""
    result = Result()
    try:
        model = saved_model(check.shape, device, folder)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            held, output_dir = _reset_peak_memory(device), Path(scratch, "run")
            with _memory_capped(check.gigabytes if device == "cuda" else None):
                run = _train(check, device, result, model_name_or_path=model, output_dir=output_dir)
            result.lines.append(f"text-env: {_speed(run).describe(_peak_memory(device) - held)}")
            _inspect(run, check, result)
            for name in check.against:
                _COMPARISONS[name](run, check, device, model, result)
    except TextEnvError as error:
        result.failures.append(str(error))
    except Exception:
        result.failures.append(traceback.format_exc())
        result.has_raised = True
    return result


@contextmanager
def _memory_capped(gigabytes: int | None) -> Iterator[None]:
    if gigabytes is None:
        yield
        return
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(min((gigabytes * 2**30 - _CUDA_BYTES) / total, 1.0))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def _train(check: Check, device: str, result: Result, **where: Any) -> Run:
    work, fast_path = check.work, check.settings.get("fast_path", True)
    settings: dict[str, Any] = {
        "device": device,
        "algorithm": check.algorithm,
        "dtype": check.dtype,
        "use_peft": True,
        "max_steps": STEPS,
        "max_turns": work.turns,
        "max_new_tokens": work.turn_length,
        "batch_size": work.episodes,
        "mini_batch_size": work.episodes,  # The gradient check needs a checkpoint after exactly one update.
        "save_steps": 1,
        "learning_rate": LEARNING_RATE,
        "eval_episodes": 0,
        "num_threads": None if device == "cuda" else 1,  # More threads only slow a tiny model down.
    } | ({"num_generations": GROUP} if check.algorithm == "grpo" else {})
    with redirect_stdout(io.StringIO()) as output:
        run: Run = train(task_of(check.shape, work), **settings, **check.settings, **where)
    text = " ".join(output.getvalue().split())
    path = "fast path" if fast_path else "padded path"
    if path not in text or (fast_path and "padded path" in text):
        result.failures.append(f"The run did not take the {path}. It printed:\n{output.getvalue()}")
    return run


def _speed(run: Run) -> Speed:
    last = run.metrics[-1]
    return Speed(round(last["tokens/model"] * last["episodes"]), last["time/rollout"], last["time/update"])


def _inspect(run: Run, check: Check, result: Result) -> None:
    """Check each step's gradient and `replay_gap`, and that every trainable layer has changed."""
    metrics = run.metrics
    result.require(len(metrics) == STEPS, f"The run took {len(metrics)} steps instead of {STEPS}.")
    for line in metrics:
        norm, step = line.get("grad_norm"), line["step"]  # A run reads a number that is not finite as None.
        result.require(norm, f"The gradient norm of step {step} is {norm}.")
        result.require(not line.get("skipped_updates"), f"A gradient of step {step} was not finite.")
    has_experts = "num_experts" in check.shape.options
    gap, limit = (
        ("replay_gap/mean", MEAN_GAP_LIMIT) if has_experts else ("replay_gap", GAP_LIMITS[check.dtype])
    )
    result.require_at_most(gap, max(math.inf if line[gap] is None else line[gap] for line in metrics), limit)

    weights = _weights(run.final)
    result.require(all(w.isfinite().all() for w in weights.values()), "Some trained weights are not finite.")
    # LoRA's B matrices and the value head start at zero.
    from_zero = [name for name in weights if "lora_B" in name] + ["weight"] * (check.algorithm == "ppo")
    unmoved = [name for name in from_zero if not weights[name].any()]
    result.require(not unmoved, f"{len(unmoved)} of {len(from_zero)} weights did not move: {unmoved[:3]}")


def _compare_with_plain(run: Run, check: Check, device: str, model: Path, result: Result) -> None:
    """`replay_gap` cannot show a fault that the rollout and the update share, but a plain model can."""
    _reset_peak_memory(device)
    with without_cudnn_attention():
        baseline = Baseline(check, model, run.checkpoint(1), device)
        gap, share = baseline.largest_gap(_episodes(run, 2)), baseline.share_not_followed(_episodes(run, 1))
    result.require_at_most("gap to a plain forward pass", gap, GAP_LIMITS[check.dtype])
    result.require_at_most("share of the plain gradient not followed", share, GRADIENT_LIMITS[check.dtype])


def _compare_with_generate(run: Run, check: Check, device: str, model: Path, result: Result) -> None:
    held = _reset_peak_memory(device)
    with without_cudnn_attention():
        baseline = Baseline(check, model, run.checkpoint(1), device)
        *_, speed = [baseline.step(_episodes(run, step)) for step in range(1, STEPS + 1)]
    result.compare("generate", _speed(run), speed, _peak_memory(device) - held)


def _compare_with_trl(run: Run, check: Check, device: str, model: Path, result: Result) -> None:
    if not (find_spec("trl") and find_spec("datasets")):
        result.lines.append("trl was not measured. It needs: pip install trl==1.20.0")
        return
    from .peer import trl_speed

    for name, continuous in ("trl with generate", False), ("trl with continuous batching", True):
        held = _reset_peak_memory(device)
        speed = trl_speed(check, model, run.checkpoint(1), _episodes(run, STEPS), device, continuous)
        result.compare(name, _speed(run), speed, _peak_memory(device) - held)


def _compare_with_floor(run: Run, check: Check, device: str, _: Path, result: Result) -> None:
    result.lines += compared_with_floor(_speed(run), check.shape, check.work, _episodes(run, STEPS), device)


def _compare_with_resumed(run: Run, check: Check, device: str, _: Path, result: Result) -> None:
    """Take the last step again, in a copy of the run that looks as if it was killed during that step.

    Two separate runs could not be compared on a GPU: once their weights differ by rounding, they sample
    different tokens.
    """
    later = shutil.ignore_patterns("final", "summary.json", f"{step_name(STEPS)}*")
    copy = shutil.copytree(run.path, run.path.with_name("resumed"), ignore=later)
    _reset_peak_memory(device)
    resumed = _train(check, device, result, resume_from_checkpoint=copy)
    expected, actual = ([e.histories[0].token_ids for e in _episodes(r, STEPS)] for r in (run, resumed))
    result.require(expected == actual, "The resumed run sampled other tokens than the uninterrupted one.")
    before, whole, again = map(_weights, (run.checkpoint(STEPS - 1), run.final, resumed.final))
    # The value head is small, so an error in it would be lost in one norm over all the weights.
    for part, is_adapter in ("adapter", True), ("value head", False):
        names = [name for name in whole if ("lora_" in name) == is_adapter]
        error, change = (
            torch.cat([(whole[name] - other[name]).flatten() for name in names]).norm()
            for other in (again, before)
        )
        result.require_at_most(f"relative error of the resumed {part}", float(error / change), RESUME_LIMIT)


_COMPARISONS: dict[str, Callable[[Run, Check, str, Path, Result], None]] = {
    "plain": _compare_with_plain,
    "generate": _compare_with_generate,
    "trl": _compare_with_trl,
    "floor": _compare_with_floor,
    "resumed": _compare_with_resumed,
}


def _episodes(run: Run, step: int) -> list[Episode]:
    return list(run.episodes(step_name(step)))


def _weights(folder: Path) -> dict[str, Tensor]:
    return load_file(folder / "adapter_model.safetensors") | load_file(folder / VALUE_HEAD_FILE)


def _reset_peak_memory(device: str) -> int:
    """Free what earlier work has left on the GPU. Return the bytes that are still held."""
    if device != "cuda":
        return 0
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


def _peak_memory(device: str) -> int:
    """On a CPU, this is the peak of the whole process so far."""
    return torch.cuda.max_memory_allocated() if device == "cuda" else peak_memory()
