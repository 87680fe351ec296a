"""What each process runs in test_sharding.py. All results go to files in the working folder."""

import json
import os
import signal
import sys
import threading
from pathlib import Path

import peft
import torch
from accelerate.state import AcceleratorState
from accelerate.utils import patch_environment

from tests import games, programs, resumable, tiny
from tests.trainers import scored_by
from tests.vllm_stand_in import StandIn
from text_env import Algorithm, Callback, TextEnvError, train
from text_env.config.yaml_file import read_yaml
from text_env.models.distributed import sharded_saving
from text_env.models.shards import local

RANK = int(os.environ.get("RANK", 0))
SHORT = {"max_steps": 3, "eval_steps": 2, "num_threads": 1}
UNEVEN = {"batch_size": 7, "mini_batch_size": 7, "eval_episodes": 3, "num_threads": 1}
RESUMED = {"max_steps": 4, "lr_scheduler_type": "constant", "eval_steps": 0, "ppo_epochs": 1}
# Each case has an architecture, a task and settings. With `pack_tokens`, the processes have unequal packs.
CASES = {
    "ppo": (
        "llama",
        resumable.task,
        SHORT | {"warm_start": "peeking", "warm_start_episodes": 5, "batch_size": 7, "mini_batch_size": 3},
    ),
    "grpo": (
        "llama",
        resumable.task,
        SHORT | {"algorithm": "grpo", "use_peft": True, "mini_batch_size": 7, "load_best_model_at_end": True},
    ),
    "tied": (
        "gpt2",
        tiny.task,
        UNEVEN | {"gradient_checkpointing": True, "pack_tokens": 3, "weight_decay": 0.1},
    ),
    "padded": ("llama", programs.task, UNEVEN | {"fast_path": False}),
    "constrained": ("bytes", games.task, UNEVEN | {"turn_gamma": 0.9, "mini_batch_turns": 6, "history": 0}),
    "experts": ("mixtral", tiny.task, UNEVEN),
    "lone episode": ("llama", tiny.task, {"batch_size": 1, "eval_episodes": 1, "num_threads": 1}),
}


def save_models(folder):
    games.save_model(folder / "bytes")
    for architecture in "llama", "gpt2", "mixtral":
        tiny.save(folder / architecture, architecture, tiny.toy_tokenizer(), spread=0.1)


class Worsens(Callback):
    """Makes the first step the best one."""

    def on_step_end(self, trainer, metrics, episodes):
        trainer.state.best = 99.0, 1


def cases(models, **options):
    for name, (architecture, task, settings) in CASES.items():
        train(task, model=models / architecture, output_dir=name, **settings, **options)
    for use_peft in False, True:
        best = {"load_best_model_at_end": True, "eval_steps": 1, "validation_episodes": 2, "save_steps": 1}
        settings = UNEVEN | best | options | {"use_peft": use_peft, "output_dir": f"best-{use_peft}"}
        train(tiny.task, model=models / "llama", callbacks=[Worsens()], **settings)


class Counts(Callback):
    def on_train_end(self, trainer):
        weights = list(trainer.policy.model.parameters())
        moments = [trainer.optimizer.state[weight]["exp_avg"] for weight in weights]
        self.shares = [
            sum(local(t).numel() for t in tensors) / sum(t.numel() for t in tensors)
            for tensors in (weights, moments)
        ]


class FailsInOneLoss(Algorithm):
    steps = 0

    def advantages(self, groups, kl_coef):
        self.steps += 1
        return [episode.score for group in groups for episode in group]

    def loss(self, outputs, targets):
        assert RANK == 0 or self.steps < 3, "a wrong loss"
        return super().loss(outputs, targets)


def in_third_step(action):
    """A task whose reward calls `action` in the second process alone."""
    calls = iter(range(99))
    return scored_by(lambda self, episode: (action() or 1) if RANK == 1 and next(calls) == 20 else 1)


def outcome(task, **settings):
    try:
        train(task, max_steps=9, **settings)
    except (TextEnvError, AssertionError, KeyboardInterrupt) as error:
        return f"{type(error).__name__}: {error}"


class Dies(Callback):
    """Kills the second process inside a backward pass of the fourth step."""

    def on_rollout_end(self, trainer, episodes):
        if RANK == 1 and trainer.state.step == 3:
            layer = trainer.policy.model.model.layers[0].mlp
            layer.register_full_backward_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))


def with_vllm(model):
    """Run both cluster recipes, with a server in each process. Return how many turns this one wrote."""
    with StandIn(model) as server:
        urls = [None, None]
        torch.distributed.all_gather_object(urls, server.url)
        less = {
            "dialect": "request_call",
            "max_new_tokens": 1,
            "max_length": 200,
            "max_steps": 3,
            "eval_steps": 2,
        }
        less |= UNEVEN | {
            "batch_size": 16,
            "validation_episodes": 2,
            "learning_rate": 2e-3,
            "algorithm": "ppo",
        }
        for name in "one-machine", "two-machines":
            recipe = read_yaml(Path(__file__).parents[3] / f"configs/cluster-{name}.yaml")
            recipe |= {"model_name_or_path": model, "chat_template_kwargs": {}, "vllm_server_base_url": urls}
            del recipe["num_generations"]  # PPO refuses an option of GRPO.
            train(tiny.task, output_dir=name, **recipe | less)
        turns = sum(bool(body["temperature"]) for body in server.completions)

        class Hangs(Callback):
            """The servers stop answering after the second step, and then the signal comes."""

            def on_step_end(self, trainer, metrics, episodes):
                if metrics["step"] == 2:
                    server.stop()
                    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGTERM]).start()

        flags = {
            "use_vllm": True,
            "vllm_server_base_url": urls,
            "vllm_server_timeout": 1000,
            "num_threads": 1,
        }
        flags |= {"model": model, "fsdp": True, "output_dir": "waiting", "callbacks": [Hangs()]}
        return turns, outcome(tiny.task, **flags)


def in_mixed_precision(settings):
    """Return the types of the weights that a layer computes with."""
    types = set()

    class Looks(Callback):
        def on_train_begin(self, trainer):
            layer = trainer.policy.model.model.layers[0].mlp.up_proj
            layer.register_forward_pre_hook(lambda *_: types.add(str(layer.weight.dtype)))

    AcceleratorState._reset_state()
    with patch_environment(ACCELERATE_MIXED_PRECISION="bf16"):
        train(tiny.task, output_dir="bfloat16", callbacks=[Looks()], kl_coef=0.1, **settings)
    AcceleratorState._reset_state()
    return sorted(types)


def everything(models):
    cases(models, fsdp=True)
    plain, counts = {"model": models / "llama", "fsdp": True, "num_threads": 1}, Counts()
    train(resumable.task, output_dir="unbroken", callbacks=[counts], **plain, **RESUMED)
    train(resumable.task, output_dir="half", **plain, **RESUMED | {"max_steps": 2})
    for name in "from-one", "lora-from-one":
        train(resumable.task, resume_from_checkpoint=name, max_steps=4, fsdp=True)
    results = {
        "shares": counts.shares,
        "reward": outcome(in_third_step(lambda: 1 / 0), output_dir="reward", **plain),
        "loss": outcome(tiny.task, algorithm=FailsInOneLoss(), output_dir="loss", **plain),
        "signal": outcome(in_third_step(lambda: os.kill(os.getpid(), 15)), output_dir="signal", **plain),
        "dora": outcome(tiny.task, peft_config=peft.LoraConfig(use_dora=True), output_dir="dora", **plain),
    }
    results["servers"], results["waiting"] = with_vllm(models / "llama")
    results["bfloat16"] = in_mixed_precision(plain)
    sharded_saving.FILE_BYTES = 1
    train(tiny.task, model=models / "mixtral", output_dir="in files", fsdp=True, **UNEVEN)
    sharded_saving.FILE_BYTES = 2**28
    Path(f"results-{RANK}.json").write_text(json.dumps(results))
    with_file = plain | RESUMED | {"output_dir": "killed", "save_steps": 2}
    train(resumable.__file__, callbacks=[Dies()], **with_file)


if __name__ == "__main__":
    everything(Path(sys.argv[1]))
