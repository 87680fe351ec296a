import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests import resumable, tiny
from tests.resumable import contents
from text_env import Run, Task, TextEnvError, load_agent, train
from text_env.cli.main import main
from text_env.console.display import Display
from text_env.runs import atomic
from text_env.runs.writer import RunWriter
from text_env.training import rollback
from text_env.training.callbacks.validation import Validation
from text_env.training.run import checkpoints
from text_env.training.trainer import Trainer
from text_env.training.update.update import Update

pytestmark = pytest.mark.usefixtures("in_tmp")
ROOT = Path(__file__).parents[3]


def at_call(monkeypatch, owner, name, number, act):
    """Do `act` just after the method's call of that number."""
    original, calls = getattr(owner, name), itertools.count(1)

    def wrapper(*arguments, **options):
        result = original(*arguments, **options)
        if next(calls) == number:
            act()
        return result

    monkeypatch.setattr(owner, name, wrapper)


def raising(error):
    def act():
        raise error

    return act


def sending(number):
    return lambda: signal.raise_signal(number)


def run(model, folder="run", **settings):
    return train(resumable.__file__, model_name_or_path=model, output_dir=folder, **settings)


@pytest.mark.long
@pytest.mark.xdist_group("interrupted")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_peft": True},
        {"use_peft": True, "warm_start": "peeking", "warm_start_episodes": 8, "algorithm": "grpo"},
    ],
    ids=["whole", "lora", "warm grpo"],
)
@pytest.mark.parametrize(
    ("owner", "name", "number"),
    [
        (Validation, "_validate", 2),
        (Update, "_apply", 15),
        (RunWriter, "add_metrics", 5),
        (Trainer, "train", 1),
    ],
    ids=["validating", "updating", "logging", "ending"],
)
def test_an_interrupted_run_resumes_to_the_same_bits(toy_model, settings, owner, name, number, monkeypatch):
    whole = resumable.unbroken(settings, lambda: run(toy_model, "whole", **settings))
    assert {line["curriculum/phase"] for line in whole["metrics"]} == {1, 2}
    at_call(monkeypatch, owner, name, number, sending(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        run(toy_model, **settings)
    assert Run.open("run").checkpoints[-1] >= len(Run.open("run").metrics) > 0
    assert contents(train(resume_from_checkpoint="run").path) == whole


WARM = {"warm_start": "peeking", "warm_start_episodes": 20, "warm_start_epochs": 2}


@pytest.mark.long
@pytest.mark.parametrize("max_steps", [0, 2])
@pytest.mark.parametrize("how", ["signal", "clock", "crash"])
def test_a_warm_start_that_stops_midway_goes_on_from_its_last_batch(
    toy_model, how, max_steps, monkeypatch, capsys
):
    settings = WARM | {"max_steps": max_steps}
    whole = run(toy_model, "whole", **settings)
    with monkeypatch.context() as patch:
        if how == "clock":
            clock = [0.0]
            patch.setattr(time, "monotonic", lambda: clock[0])
            at_call(patch, Update, "_apply", 4, lambda: clock.insert(0, 61.0))
            assert run(toy_model, max_time="1m", **settings).summary.keys() >= {"after"}
        else:  # a crash in an optimiser step leaves weights that must not be saved
            at_call(
                patch,
                Update,
                "_apply",
                5 if how == "crash" else 4,
                raising(KeyboardInterrupt) if how == "crash" else sending(signal.SIGINT),
            )
            with pytest.raises(KeyboardInterrupt):
                run(toy_model, save_minutes=1e-9 if how == "crash" else 10, **settings)
    assert main(["eval", "--run", "run/checkpoints/step-000000", "--against", "warm"]) == 2
    assert "in the middle of its warm start" in capsys.readouterr().err
    stored = checkpoints.load_state(first := Run.open("run").checkpoint(0))
    assert stored.sft_seconds > 0
    stored.sft_seconds = 1e6
    checkpoints.write_state(first, stored)
    resumed = train(resume_from_checkpoint="run", max_time=None)
    assert resumed.summary["warm_start"]["seconds"] > 1e6
    assert "Resuming after batch 4 of the warm start." in capsys.readouterr().out
    assert contents(resumed.path) == contents(whole.path)
    assert resumed.summary["warm_start"]["losses"] == whole.summary["warm_start"]["losses"]


@pytest.mark.long
@pytest.mark.parametrize(("largest", "saved"), [(10**6, 2), (0, 3)])
def test_sigterm_takes_back_a_half_done_update_or_finishes_one_too_large_to_copy(
    toy_model, largest, saved, monkeypatch, capsys
):
    whole = contents(run(toy_model, "whole").path)
    monkeypatch.setattr(rollback, "MAX_PARAMETERS", largest)
    at_call(monkeypatch, Update, "_apply", 14, sending(signal.SIGTERM))
    command = f"train --task {resumable.__file__} --model_name_or_path {toy_model} --output_dir run"
    command += " --resume_from_checkpoint auto"
    assert main(command.split()) == 143
    said = capsys.readouterr().out
    assert "text-env train --resume_from_checkpoint run" in said
    assert ("Finishing this update" in said) == (not largest)
    assert Run.open("run").checkpoints == [saved]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    for _ in range(2):
        assert main(command.split()) == 0
        assert contents("run") == whole
    assert "run is finished" in capsys.readouterr().out


def test_an_update_is_finished_and_saved_though_the_reader_of_the_output_is_gone(toy_model, monkeypatch):
    def interrupt():
        monkeypatch.setattr(Display, "say", lambda *_: sys.exit(1))  # as rich does on a broken pipe
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(rollback, "MAX_PARAMETERS", 0)
    at_call(monkeypatch, Update, "_apply", 14, interrupt)
    with pytest.raises(SystemExit):
        run(toy_model, eval_steps=0)
    assert Run.open("run").checkpoints == [3]


def test_a_folder_is_replaced_before_the_old_one_is_deleted(monkeypatch):
    def write(text):
        with atomic.writing(Path("folder")) as partial:
            partial.mkdir()
            (partial / "file").write_text(text)

    write("old")
    found, delete = [], shutil.rmtree
    monkeypatch.setattr(
        shutil, "rmtree", lambda path: (found.append(Path("folder/file").read_text()), delete(path))
    )
    write("new")
    assert (found, list(Path().iterdir())) == (["new"], [Path("folder")])


@pytest.mark.long
@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_twenty_kills_at_random_moments_each_resume_to_the_same_result(toy_model):
    command = [sys.executable, "-m", "tests.training.run.kills", toy_model]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    results = json.loads(Path("results.json").read_text())
    assert [result["same"] for result in results] == [True] * 20
    assert sum(result["unfinished"] for result in results) >= 10
    assert any(result["saving"] for result in results)


@pytest.mark.long
@pytest.mark.parametrize(
    ("owner", "name", "number", "error", "cause"),
    [
        (checkpoints, "save_file", 3, OSError(errno.ENOSPC, "No space left on device"), "The disk is full"),
        (RunWriter, "add_episodes", 11, OSError(errno.ENOSPC, "No space left on device"), "The disk is full"),
        (Update, "_apply", 20, RuntimeError("DefaultCPUAllocator: can't allocate memory"), "Out of memory"),
    ],
)
@pytest.mark.parametrize("largest", [10**6, 0])
def test_a_full_disk_or_memory_is_a_message_and_loses_nothing(
    toy_model, owner, name, number, error, cause, largest, monkeypatch
):
    whole = contents(run(toy_model, "whole").path)
    monkeypatch.setattr(rollback, "MAX_PARAMETERS", largest)
    at_call(monkeypatch, owner, name, number, raising(error))
    with pytest.raises(TextEnvError, match=cause):
        run(toy_model, save_steps=2)
    assert not list(Path("run").rglob(".*.partial"))
    assert contents(train(resume_from_checkpoint="run").path) == whole


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_a_write_that_the_system_refuses_for_lack_of_space_is_that_message(toy_model, monkeypatch):
    at_call(
        monkeypatch,
        RunWriter,
        "add_metrics",
        1,
        lambda: Path("run/episodes/step-000002.jsonl").symlink_to("/dev/full"),
    )
    with pytest.raises(TextEnvError, match="The disk is full"):
        run(toy_model)
    assert Run.open("run").checkpoints == [1]


def test_max_time_stops_evaluates_and_saves_and_the_run_goes_on_later(toy_model, monkeypatch, capsys):
    whole, clock = contents(run(toy_model, "whole").path), [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    at_call(monkeypatch, RunWriter, "add_metrics", 2, lambda: clock.insert(0, 5401.0))
    stopped = run(toy_model, max_time="1h30m")
    assert (stopped.summary["steps"], "after" in stopped.summary, stopped.final.is_dir()) == (2, True, True)
    assert contents(train(resume_from_checkpoint=stopped, max_time=None).path) == whole
    assert not list(stopped.path.glob("set-aside/*/final"))
    assert "Changed since the run stopped: max_time from 1h30m to None." in capsys.readouterr().out


@pytest.mark.long
def test_a_finished_run_can_be_lengthened_but_not_given_another_model_shape(toy_model):
    plain = {"lr_scheduler_type": "constant", "eval_steps": 2, "use_peft": True}
    whole = contents(run(toy_model, "whole", **plain).path)
    run(toy_model, max_steps=4, **plain)
    with pytest.raises(TextEnvError, match="has lora_r 8, which cannot change to 4"):
        train(resume_from_checkpoint="run", lora_r=4)
    assert contents(train(resume_from_checkpoint="run/checkpoints/step-000004", max_steps=8).path) == whole


def test_checkpoints_fall_due_by_time_and_pruning_keeps_the_latest_and_the_best(toy_model, monkeypatch):
    seen = []
    at_call(monkeypatch, RunWriter, "add_metrics", 5, lambda: seen.append(Run.open("timed").checkpoints))
    run(toy_model, "timed", save_minutes=1e-9, eval_steps=0)
    assert (seen, Run.open("timed").checkpoints) == ([[5]], [8])

    scores = iter([0.1, 0.9, 0.2, 0.3, 0.9, 0.1, 0.1, 0.1])
    monkeypatch.setattr(
        Validation,
        "_validate",
        lambda *_: dict.fromkeys(["validation/mean", "validation/low", "validation/high"], next(scores)),
    )
    pruned = run(toy_model, save_steps=1, eval_steps=1, save_total_limit=3)
    assert (pruned.checkpoints, pruned.summary["best_step"]) == ([2, 7, 8], 2)


def test_past_their_limit_transcripts_are_thinned_and_the_run_says_so(toy_model, capsys):
    whole, thinned = run(toy_model, "whole"), run(toy_model, max_transcript_mb=0.03)
    assert capsys.readouterr().out.count("have reached --max_transcript_mb") == 1
    every, kept = (
        [episode.score for episode in stored.episodes("step-000008")] for stored in (whole, thinned)
    )
    assert (min(kept), max(kept)) == (min(every), max(every))
    assert len(kept) == thinned.metrics[-1]["episodes/stored"] <= 4
    assert (len(thinned.entries("step-000001")), len(thinned.entries("validation-000008"))) == (12, 6)


@pytest.mark.long
def test_a_second_live_process_is_refused(toy_model, monkeypatch):
    errors = []

    def second():
        command = [sys.executable, "-m", "text_env", "train", "--resume_from_checkpoint", "run"]
        errors.append(
            subprocess.run(
                command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True
            ).stderr
        )

    at_call(monkeypatch, RunWriter, "add_metrics", 4, second)
    assert len(run(toy_model).metrics) == 8
    assert f"Another process is writing {Path.cwd() / 'run'}" in errors[0]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"resume_from_checkpoint": "auto"}, "so it needs one"),
        ({"resume_from_checkpoint": "run/checkpoints/step-000002"}, "resumes from its last checkpoint"),
        ({"resume_from_checkpoint": "run", "output_dir": "other"}, "in its own folder"),
        ({"output_dir": "run"}, "continue it with --resume_from_checkpoint auto"),
        ({"max_time": "8"}, "as in 8h"),
    ],
)
def test_a_wrong_way_to_resume_is_named(toy_model, settings, cause):
    run(toy_model, max_steps=3, save_steps=2)
    with pytest.raises(TextEnvError, match=cause):
        train(**settings)


def test_a_dry_run_reports_time_and_memory_and_stores_nothing(toy_model, monkeypatch, capsys):
    updates = []
    at_call(monkeypatch, Update, "__call__", 2, lambda: updates.append(2))
    assert (
        train(tiny.task, model_name_or_path=toy_model, dry_run=True, algorithm="grpo", task_args={"prize": 0})
        is None
    )
    output = capsys.readouterr().out
    assert "A step takes" in output
    assert float(output.split("Peak memory was ")[1].split()[0]) > 0.1
    assert (updates, list(Path().iterdir())) == ([2], [])


def test_no_code_is_run_from_a_run_folder(toy_model, capsys):
    stored = run(toy_model, max_steps=1, eval_episodes=2)
    assert not [path for path in stored.path.rglob("*.*") if path.suffix in (".bin", ".pt", ".pkl", ".py")]
    for name in "planted.py", "final/planted.py":
        (stored.path / name).write_text("open('ran', 'w'); raise SystemExit")
    config = json.loads((stored.final / "config.json").read_text())
    config |= {"model_type": "planted", "auto_map": {"AutoConfig": "planted.Config"}}
    (stored.final / "config.json").write_text(json.dumps(config))
    for file in stored.path / "config.yaml", stored.final / "text_env.yaml":
        file.write_text(file.read_text().replace("trust_remote_code: false", "trust_remote_code: true"))
    assert main(["eval", "--run", "run"]) == main(["export", "run", "out"]) == 2
    with pytest.raises(TextEnvError, match="custom code"):
        load_agent("run")

    file = stored.path / "config.yaml"
    file.write_text(file.read_text().replace(resumable.__file__, "run/planted.py"))
    for command in "eval --run run", "replay run", "train --resume_from_checkpoint run":
        assert main(command.split()) == 2
        assert f"No code is run from inside {Path.cwd() / 'run'}" in capsys.readouterr().err
    shutil.copyfile(file, stored.final / "text_env.yaml")
    assert main(["eval", "--run", "run/final"]) == 2
    assert "No code is run from inside" in capsys.readouterr().err
    assert not Path("ran").exists()


def test_the_run_folder_of_format_1_opens_replays_and_resumes():
    """Never write this folder anew: it stands for the runs that users have."""
    shutil.copytree(ROOT / "tests/runs/format-1", "run")
    task = ["--task", resumable.__file__]
    old = Run.open("run")
    assert ([line["step"] for line in old.metrics], old.checkpoints) == ([1, 2, 3], [0, 3])
    assert old.summary["after"]["mean"] == pytest.approx(sum(e.score for e in old.episodes("after")) / 2)
    assert main(["view", "run", "--html", "report.html"]) == main(["replay", "run", *task]) == 0
    assert load_agent("run").play(resumable.Graded(), level="easy").end
    before = old.metrics
    assert main(["train", "--resume_from_checkpoint", "run", "--max_steps", "5", *task]) == 0
    assert old.metrics[:3] == before
    expected = json.loads((ROOT / "tests/runs/format-1-continued.json").read_text())
    for line, values in zip(old.metrics[3:], expected, strict=True):
        assert {key: line[key] for key in values} == pytest.approx(values, rel=1e-3)


def test_resuming_keeps_options_and_checkpoints_and_never_wipes_a_finished_run(toy_model, capsys):
    settings = {"model_name_or_path": toy_model, "output_dir": "run", "task_args": {"prize": 3}}
    train(tiny.task, max_steps=3, save_steps=1, **settings)
    reworded = Task(simulation=tiny.Guess, prompt="Guess.")
    resumed = train(reworded, resume_from_checkpoint="run", max_steps=6, save_steps=5)
    assert (resumed.config["task_args"], resumed.checkpoints) == ({"prize": 3}, [1, 2, 3, 5, 6])
    assert "the task's instructions, prompt" in capsys.readouterr().out
    shutil.rmtree("run/checkpoints")
    with pytest.raises(TextEnvError, match="a final model but no checkpoint"):
        train(tiny.task, resume_from_checkpoint="auto", **settings)
    assert len(resumed.metrics) == 6
