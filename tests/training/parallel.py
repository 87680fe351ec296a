"""What each process runs in test_parallel.py. All results go to files in the working folder."""

import json
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import torch

import text_env
from benchmarks import trl_oracle
from tests import programs, resumable, tiny
from tests.trainers import scored_by
from text_env import Callback, Task, TextEnvError, Unscored, train
from text_env.models.distributed.processes import Processes
from text_env.training.callbacks.run_log import RunLog

RANK, COUNT = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def ranks(completion_ids):
    """Each reward depends on the whole batch."""
    return [sum(other < ids for other in completion_ids) for ids in completion_ids]


CASES = {
    "ppo": (
        resumable.task,
        {"warm_start": "peeking", "warm_start_episodes": 5, "batch_size": 7, "mini_batch_size": 3},
    ),
    # With minibatches of 5, the first one gives some weights a gradient that is rounding error alone.
    # Adam magnifies that error, so the run would depend on the order of a sum.
    "grpo": (resumable.task, {"algorithm": "grpo", "use_peft": True, "mini_batch_size": 7}),
    "batch rewards": (
        Task(simulation=tiny.Guess, reward_funcs=[ranks], prompt="", defaults=tiny.task.defaults),
        {"batch_size": 7, "mini_batch_size": 7, "rollout_batch_size": 2, "weight_decay": 0.1},
    ),
    "program": (programs.task, {"batch_size": 7, "mini_batch_size": 7, "eval_episodes": 3}),
    "lone episode": (tiny.task, {"batch_size": 1, "eval_episodes": 1}),
    "unscored": (
        scored_by(lambda self, e: Unscored("red") if self.colour == "red" else len(e.calls)),
        {"batch_size": 2},
    ),
}


def legacy(early_stopping):
    """Each process has its own queries; in the first batch, the second has nothing to train on."""
    model, size = trl_oracle.model(text_env), 4 // COUNT
    config = text_env.PPOConfig(
        batch_size=size,
        mini_batch_size=size // 2,
        learning_rate=0.1,
        early_stopping=early_stopping,
        target_kl=1e-9,
        use_score_scaling=True,
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = [torch.tensor([number]) for number in range(8)]
    trainer = text_env.PPOTrainer(config, model, None, trl_oracle.tokenizer(), data, optimizer, list)
    rows = range(4)[RANK * size :][:size]
    for step in range(3):
        queries = [torch.arange(1, 3 + row) for row in rows]
        responses = [torch.arange(2 + step, 4 + step + 2 * row) for row in rows]
        masks = [
            torch.ones_like(response) * (step > 0 or row < 2)
            for row, response in zip(rows, responses, strict=True)
        ]
        torch.manual_seed(step)  # it decides the minibatches, and sharing out a dataset draws from it
        stats = trainer.step(queries, responses, [float(row * step) for row in rows], masks)
        trainer.log_stats(stats, {}, [1.0] * size)
    trainer.save_pretrained(f"legacy-{early_stopping}")
    seen = sorted(int(row) for batch in trainer.dataloader for row in batch)
    return {"kl": stats["objective/kl"], "tokens": len(stats["ppo/policy/ratio"]), "seen": seen}


def everything(model):
    for name, (task, settings) in CASES.items():
        train(task, model_name_or_path=model, output_dir=name, num_threads=1, **settings)
    plain = {"model_name_or_path": model, "lr_scheduler_type": "constant", "eval_steps": 2}
    train(resumable.task, output_dir="unbroken", **plain)
    for steps in 4, 8:
        train(resumable.task, output_dir="resumed", resume_from_checkpoint="auto", max_steps=steps, **plain)
    results = {"legacy": [legacy(False), legacy(True)]}

    calls = iter(range(99))
    failing = scored_by(lambda self, episode: 1 / (RANK < COUNT - 1 or next(calls) < 20))
    try:
        train(failing, model_name_or_path=model, output_dir="failed", max_steps=9)
    except TextEnvError as error:
        results["error"] = str(error)
    Path(f"results-{RANK}.json").write_text(json.dumps(results))


def dying(model):
    calls = iter(range(99))
    task = scored_by(lambda self, episode: os._exit(9) if RANK == 1 and next(calls) == 20 else 1)
    train(task, model_name_or_path=model, output_dir="died", max_steps=9)


def stalling(model, method):
    """In step 3, the second process stalls for good, and the first gets SIGTERM while it waits."""
    owner = {"sum_gradients": Processes, "on_update_end": RunLog}[method]
    original, steps = getattr(owner, method), []

    def stall(*arguments):
        if len(steps) == 2 and RANK == 0:
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGTERM]).start()
        elif len(steps) == 2:
            threading.Event().wait()
        return original(*arguments)

    class Counting(Callback):
        def on_step_end(self, trainer, metrics, episodes):
            steps.append(metrics["step"])

    setattr(owner, method, stall)
    with suppress(KeyboardInterrupt):
        train(tiny.task, model_name_or_path=model, output_dir="run", max_steps=9, callbacks=[Counting()])


if __name__ == "__main__":
    for name in sys.argv[2:]:
        {"everything": everything, "dying": dying}[name](sys.argv[1])
