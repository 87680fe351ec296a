import pytest

from tests import resumable, tiny
from tests.resumable import contents
from tests.trainers import scored_by
from text_env import Callback, Run, TextEnvError, evaluate, train

pytestmark = pytest.mark.usefixtures("in_tmp")


class Counting(Callback):
    def __init__(self, stop_at=None, fail_at=None):
        self.steps, self.stop_at, self.fail_at = [], stop_at, fail_at

    def on_step_end(self, trainer, metrics, episodes):
        if metrics["step"] == self.fail_at:
            raise RuntimeError("The callback failed.")
        self.steps.append(metrics["step"])
        metrics["seen"] = len(self.steps) * len(episodes)
        if metrics["step"] == self.stop_at:
            trainer.stop()

    def state(self):
        return self.steps

    def load_state(self, state):
        self.steps = state


def run(model, *callbacks, folder="run", **settings):
    return train(resumable.task, model=model, output_dir=folder, callbacks=callbacks, **settings)


def test_a_stopped_run_is_finished_and_resumes_to_the_same_bits(toy_model):
    stopped = run(toy_model, Counting(stop_at=3))
    assert (stopped.summary["steps"], "after" in stopped.summary, stopped.final.is_dir()) == (3, True, True)
    resumed = run(toy_model, callback := Counting(), resume_from_checkpoint="auto")
    assert callback.steps == list(range(1, 9))
    assert [line["seen"] for line in resumed.metrics] == [12 * step for step in range(1, 9)]
    assert contents(resumed.path) == contents(run(toy_model, Counting(), folder="whole").path)


def test_an_error_stops_the_run_with_its_step_saved(toy_model):
    with pytest.raises(RuntimeError, match="The callback failed"):
        run(toy_model, Counting(fail_at=4))
    assert (Run.open("run").checkpoints[-1], len(Run.open("run").metrics)) == (4, 4)
    resumed = contents(run(toy_model, resume_from_checkpoint="auto").path)
    assert resumed["model.safetensors"] == contents(run(toy_model, folder="whole").path)["model.safetensors"]


@pytest.mark.parametrize("method", ["on_rollout_end", "on_update_end"])
def test_an_error_within_a_step_saves_the_step_before(toy_model, method):
    def fail(self, trainer, *arguments):
        assert trainer.state.step < 2

    with pytest.raises(AssertionError):
        run(toy_model, type("Failing", (Callback,), {method: fail})())
    assert Run.open("run").checkpoints == [2]
    resumed = run(toy_model, resume_from_checkpoint="auto")
    assert contents(resumed.path) == contents(run(toy_model, folder="whole").path)


class ForTransformers(Callback):
    def on_step_end(self, args, state, control, logs): ...


class Misspelt(Callback):
    def on_epoch_end(self, trainer): ...


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (Counting, "Add parentheses"),
        (print, "must be an instance of a text_env.Callback"),
        (ForTransformers(), r"takes \(self, trainer, metrics, episodes\)"),
        (Misspelt(), "on_epoch_end would never be called"),
    ],
)
def test_a_wrong_callback_is_refused_before_the_model_loads(callback, message):
    with pytest.raises(TextEnvError, match=message):
        run("no-such-model", callback)


def misleading_task():
    """Training rewards tool calls, and the held-out problems reward their absence."""
    return scored_by(
        lambda self, episode: len(episode.calls) * (1 if episode.problem.split == "train" else -1)
    )


@pytest.mark.long
@pytest.mark.parametrize("use_peft", [False, True])
def test_early_stopping_keeps_the_best_model(toy_model, use_peft):
    settings = {"model": toy_model, "max_steps": 30, "batch_size": 32, "eval_steps": 2, "eval_episodes": 32}
    settings |= {"use_peft": use_peft, "learning_rate": 1e-2, "load_best_model_at_end": True}
    stopped = train(misleading_task(), early_stopping_patience=2, output_dir="run", **settings)
    scores = {line["step"]: line["validation/mean"] for line in stopped.metrics if "validation/mean" in line}
    best = max(scores, key=scores.get)
    assert (stopped.summary["final_step"], stopped.summary["steps"]) == (best, best + 4)
    for file in stopped.final.glob("*.safetensors"):
        assert file.read_bytes() == (stopped.checkpoint(best) / file.name).read_bytes()
    assert evaluate(stopped, task=misleading_task())["mean"] == stopped.summary["after"]["mean"]

    resumed = train(misleading_task(), resume_from_checkpoint="run", early_stopping_patience=3)
    whole = train(misleading_task(), early_stopping_patience=3, **settings)
    assert contents(resumed.path) == contents(whole.path)
    assert whole.summary["steps"] == best + 6


def test_early_stopping_needs_validation():
    with pytest.raises(TextEnvError, match="needs eval_steps"):
        train(tiny.task, early_stopping_patience=2)
