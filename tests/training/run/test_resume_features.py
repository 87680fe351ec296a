"""Each option resumes bit for bit, after an interrupt in the middle of an update."""

import json
import signal
from pathlib import Path

import pytest

from tests import resumable, tiny
from tests.resumable import contents
from tests.training.run.test_resume import at_call, sending
from text_env import Task, TaskMix, train
from text_env.training.update.update import Update

pytestmark = [pytest.mark.usefixtures("in_tmp"), pytest.mark.long]
DEFAULTS = tiny.task.defaults | {
    "max_steps": 5,
    "eval_episodes": 6,
    "eval_steps": 2,
    "validation_episodes": 4,
}
ROWS = [{"prompt": "Guess." + "?" * number, "luck": number} for number in range(20)]


class FromRow(tiny.Guess):
    def start(self, seed, row):
        return super().start(row["luck"])


def progress(completions, luck, trainer_state):
    return [
        len(text) + number * trainer_state.global_step for text, number in zip(completions, luck, strict=True)
    ]


ROW_TASK = Task(simulation=FromRow, data=ROWS, prompt="", defaults=DEFAULTS)
BATCH_TASK = Task(data=ROWS, reward_funcs=[progress], prompt="", defaults=DEFAULTS)
CASES = {
    "dr_grpo": (resumable.task, {"loss_type": "dr_grpo", "scale_rewards": "batch", "entropy_coef": 0.1}),
    "cispo": (
        resumable.task,
        {"loss_type": "cispo", "epsilon_high": 5, "importance_sampling_level": "sequence"},
    ),
    "dapo": (BATCH_TASK, {"dynamic_sampling": True, "num_generations": 2, "mini_batch_size": 8}),
    "masked": (resumable.task, {"mask_truncated_completions": True}),
    "schedule": (resumable.task, {"weight_decay": 0.1, "warmup_steps": 3, "lr_scheduler_type": "cosine"}),
    "best model": (resumable.task, {"load_best_model_at_end": True, "eval_steps": 1}),
    "reward_funcs": (BATCH_TASK, {}),
    "rows": (ROW_TASK, {}),
    "mix": (TaskMix({"rows": ROW_TASK, "batch": BATCH_TASK}, weights={"rows": 0.7}), {}),
    "in the chat logs": (ROW_TASK, {"warm_start": "logs.jsonl", "warm_start_batch_size": 1}),
    "after the chat logs": (ROW_TASK, {"warm_start": "logs.jsonl"}),
}


@pytest.mark.parametrize("case", CASES)
def test_an_interrupted_run_resumes_to_the_same_bits(toy_model, case, monkeypatch, capsys):
    turns = [{"role": "user", "content": "Guess."}, {"role": "assistant", "content": "red"}]
    Path("logs.jsonl").write_text((json.dumps({"messages": turns}) + "\n") * 8)
    task, settings = CASES[case]
    whole = contents(train(task, model=toy_model, output_dir="whole", **settings).path)
    with monkeypatch.context() as patch:
        at_call(patch, Update, "_apply", 7, sending(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            train(task, model=toy_model, output_dir="run", **settings)
    capsys.readouterr()
    assert contents(train(task, resume_from_checkpoint="run").path) == whole
    assert "Resuming after" in (shown := capsys.readouterr().out)
    assert "Changed since" not in shown
