"""Reading the model of a run that is still training."""

from pathlib import Path

import pytest

from tests import tiny
from text_env import Callback, Run, TextEnvError, evaluate, export, load_agent, train
from text_env.models.loading.source import ModelSource
from text_env.runs import readers
from text_env.runs.folder import saved_model
from text_env.runs.trained import SETTINGS_FILE
from text_env.training.run.checkpoints import prune

pytestmark = pytest.mark.usefixtures("in_tmp")


def add_checkpoint(run, step):
    """Save a checkpoint and prune, as a run does."""
    run.checkpoint(step).mkdir(parents=True)
    (run.checkpoint(step) / SETTINGS_FILE).write_text(f"step: {step}")
    prune(run, [], None, None)


@pytest.fixture
def run(in_tmp):
    (in_tmp / "config.yaml").write_text("format_version: 1\nsave_minutes: 10.0")
    return Run.open(in_tmp)


def test_a_checkpoint_outlasts_its_reader_and_no_more(run):
    add_checkpoint(run, 1)
    with readers.holding_checkpoints():
        assert saved_model(run.path) == (run.checkpoint(1), {"step": 1})
        for step in 2, 3:
            add_checkpoint(run, step)
        assert run.checkpoints == [1, 3]
    add_checkpoint(run, 4)
    assert run.checkpoints == [4]


def test_a_checkpoint_that_goes_just_before_it_is_held_gives_way_to_the_next(run, monkeypatch):
    add_checkpoint(run, 1)
    hold = readers.hold

    def late_hold(checkpoint):
        if checkpoint == run.checkpoint(1):
            add_checkpoint(run, 2)
        return hold(checkpoint)

    monkeypatch.setattr(readers, "hold", late_hold)
    with readers.holding_checkpoints():
        assert saved_model(run.path)[0] == run.checkpoint(2)


def test_a_missing_model_is_explained(run):
    with pytest.raises(TextEnvError, match=r"no checkpoint yet.* every 10 minutes"):
        saved_model(run.path)
    with pytest.raises(TextEnvError, match="A run replaces its checkpoints"):
        saved_model(run.checkpoint(1))


@pytest.mark.parametrize(
    "read",
    [
        lambda: evaluate("run", task=tiny.task, episodes=2)["episodes"],
        lambda: evaluate("run/checkpoints/step-000001", task=tiny.task, episodes=2)["episodes"],
        lambda: (export("run", "out") / "model.safetensors").exists(),
        lambda: load_agent("run").play(tiny.Guess()).turns,
    ],
    ids=["eval", "eval of a checkpoint", "export", "agent"],
)
def test_a_run_may_save_while_its_checkpoint_is_being_loaded(toy_model, monkeypatch, read):
    run, load_base, results = Run(Path("run")), ModelSource.load_base, []

    def slow_load(self, *arguments, **options):
        add_checkpoint(run, 99)
        return load_base(self, *arguments, **options)

    class Reader(Callback):
        def on_rollout_end(self, trainer, episodes):
            if trainer.state.step:
                monkeypatch.setattr(ModelSource, "load_base", slow_load)
                results.append(read())
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(
            tiny.task,
            model=toy_model,
            output_dir="run",
            save_minutes=1e-9,
            eval_episodes=0,
            callbacks=[Reader()],
        )
    assert results[0]
    assert run.checkpoints == [99]
