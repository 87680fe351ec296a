import json
import shutil
import sqlite3
import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests import tiny
from text_env import TextEnvError, train

pytestmark = pytest.mark.usefixtures("in_tmp")


def trained(model, **settings):
    return train(
        tiny.task, model_name_or_path=model, max_steps=3, batch_size=64, mini_batch_size=64, **settings
    )


def rewards(run):
    return pytest.approx([line["reward/mean"] for line in run.metrics])


def test_validation_plays_the_same_held_out_problems_and_changes_no_training(toy_model):
    run, plain = trained(toy_model, eval_steps=2, validation_episodes=40), trained(toy_model)
    assert [line["reward/mean"] for line in plain.metrics] == rewards(run)
    assert ["validation/mean" in line for line in run.metrics] == [False, True, True]
    first, last = (run.entries(f"validation-00000{step}") for step in (2, 3))
    assert [entry.problem for entry in first] == [entry.problem for entry in last]
    assert {entry.problem.split for entry in last} == {"validation"}
    line = run.metrics[-1]
    assert (
        line["validation/low"]
        <= line["validation/mean"]
        == sum(e.score for e in last) / 40
        < line["validation/high"]
    )


def test_by_default_nothing_is_reported(toy_model):
    names = {path.name for path in trained(toy_model).path.iterdir()}
    assert names - {".lock"} == {
        "config.yaml",
        "metrics.jsonl",
        "episodes",
        "checkpoints",
        "final",
        "summary.json",
    }


def test_tensorboard_gets_the_metrics_and_transcripts(toy_model):
    run = trained(toy_model, report_to="tensorboard")
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("reward/mean")] == rewards(run)
    assert (
        b"\n    [prompt] Guess." in events.Tensors("transcripts/text_summary")[0].tensor_proto.string_val[0]
    )


def test_tensorboard_gets_no_step_twice_from_a_run_that_went_back_to_a_checkpoint(toy_model):
    run = trained(toy_model, report_to="tensorboard", save_steps=1)
    for step in 2, 3:
        shutil.rmtree(run.checkpoint(step))
    train(tiny.task, resume_from_checkpoint=run, max_steps=4)
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("reward/mean")] == [1, 2, 3, 4]


def test_offline_wandb_gets_the_metrics_and_a_table(toy_model, in_tmp, monkeypatch):
    from wandb.proto.wandb_internal_pb2 import Record

    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(in_tmp))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run = trained(toy_model, report_to=["wandb"])
    (folder,) = run.path.glob("wandb/offline-run-*")
    records = map(Record.FromString, log_records(next(folder.glob("*.wandb")).read_bytes()))
    items = [item for record in records for item in record.history.item]
    logged = [json.loads(item.value_json) for item in items if "reward/mean" in (item.key, *item.nested_key)]
    assert logged == rewards(run)
    table = json.loads(min(folder.glob("files/media/table/*.json")).read_text())
    assert table["columns"] == ["step", "score", "end", "transcript"]
    assert table["data"][0][3].startswith("[prompt] Guess.")
    train(tiny.task, resume_from_checkpoint=run, max_steps=4)
    assert (
        len({file.name for file in run.path.glob("wandb/offline-run-*/*.wandb")}) == 1
    )  # named by the run's id


def log_records(log):
    """wandb's file is a LevelDB log after 7 bytes of its own: blocks of 32 KB, holding records in parts."""
    at, record = 7, b""
    while at < len(log):
        if (left := -at % 32768) and left < 7:
            at += left
        size, kind = int.from_bytes(log[at + 4 : at + 6], "little"), log[at + 6]
        record, at = record + log[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # whole, or the last part
            yield record
            record = b""


@pytest.mark.long
def test_trackio_gets_the_metrics_and_a_table(toy_model, in_tmp, monkeypatch):
    """In a process of its own, as trackio chooses its folder when it is imported."""
    monkeypatch.setenv("TRACKIO_DIR", str(in_tmp / "trackio"))
    flags = ["--task", tiny.__file__, "--model_name_or_path", toy_model, "--report_to", "trackio"]
    subprocess.run([sys.executable, "-m", "text_env", "train", *flags], check=True, capture_output=True)
    rows = sqlite3.connect(in_tmp / "trackio" / "text-env.db").execute("SELECT step, metrics FROM metrics")
    logged = {step: json.loads(metrics) for step, metrics in rows}
    assert sorted(logged) == [1, 2]
    assert "reward/mean" in logged[2]
    assert "[prompt] Guess." in json.dumps(logged[2]["transcripts"])


def test_a_tracker_that_is_missing_or_unknown_is_refused_at_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(TextEnvError, match="pip install wandb"):
        trained("no/such-model", report_to="wandb")
    with pytest.raises(TextEnvError, match="'tensorboard', 'wandb' or 'trackio'"):
        trained("no/such-model", report_to="mlflow")


def test_training_ends_with_its_findings(toy_model, capsys):
    trained(toy_model, task_args={"prize": 0})
    shown = capsys.readouterr().out
    assert "All rewards were equal in steps 1 to 3" in shown
    assert "--step 3 --episode 1" in shown
