"""Run folders that are extended, edited, damaged and moved over the months."""

import json
import os
import shutil
import signal
import stat
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from tests import tiny
from text_env import Callback, Run, TextEnvError, load_agent, train
from text_env.cli.main import main
from text_env.runs import atomic
from text_env.runs.stored_settings import task_args_of
from text_env.runs.writer import RunWriter

pytestmark = [pytest.mark.usefixtures("in_tmp"), pytest.mark.long]
IDS = torch.tensor([[2, 5, 3, 7]])
TASK = """
import os, random, signal, subprocess
from pathlib import Path
from tests import tiny

class Game(tiny.Guess):
    def __init__(self, bonus_file: str = "", db: str = ""):
        self.prize, self.bonus = 1, float(Path(bonus_file).read_text()) if bonus_file else 0

    def finish(self, episode):
        pass  # HOOK
        return len(episode.calls) + self.bonus

task = tiny.toy_task(Game)
"""


def write_task(hook="pass"):
    Path("game.py").write_text(TASK.replace("pass  # HOOK", hook))


def start(model, folder="run", **settings):
    if not Path("game.py").exists():
        write_task()
    settings = {"eval_episodes": 4, "batch_size": 8, "learning_rate": 1e-2, "tool_timeout": None} | settings
    settings["num_threads"] = 1
    return train("game.py", model_name_or_path=model, output_dir=folder, **settings)


def exported_logits(run, *flags):
    shutil.rmtree("export", ignore_errors=True)
    assert main(["export", str(run), "export", *flags]) == 0
    return AutoModelForCausalLM.from_pretrained("export")(IDS).logits


def evaluated(capsys, command):
    capsys.readouterr()
    assert main(["eval", *command.split(), "--episodes", "30", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def fail_after_step(monkeypatch, step, act):
    original = RunWriter.add_metrics

    def add_metrics(self, metrics):
        original(self, metrics)
        if metrics["step"] == step:
            act()

    monkeypatch.setattr(RunWriter, "add_metrics", add_metrics)


@pytest.mark.parametrize(
    ("source", "parent_peft", "child_peft"),
    [
        ("parent/final", False, True),
        ("parent/checkpoints/step-000002", False, True),
        ("parent/final", True, True),
        ("parent/final", False, False),
    ],
)
def test_a_run_does_not_depend_on_the_run_that_it_began_from(
    toy_model, source, parent_peft, child_peft, capsys
):
    start(toy_model, "parent", use_peft=parent_peft)
    start(source, "child", use_peft=child_peft)
    before = exported_logits("child"), evaluated(capsys, "--run child --against start")
    train(resume_from_checkpoint="parent", max_steps=5, save_total_limit=1)
    if child_peft:
        plain = AutoPeftModelForCausalLM.from_pretrained("child/final")(IDS).logits
        torch.testing.assert_close(plain, before[0])
    shutil.rmtree("parent")
    assert torch.equal(exported_logits("child"), before[0])
    assert evaluated(capsys, "--run child --against start") == before[1]
    assert train(resume_from_checkpoint="child", max_steps=3).summary["steps"] == 3
    assert not torch.equal(exported_logits(Path("child").rename("moved")), before[0])


def test_a_base_model_that_has_moved_or_changed_can_be_named(toy_model, capsys):
    shutil.copytree(toy_model, "model")
    expected = exported_logits(start("model", use_peft=True).path)
    Path("model").rename("elsewhere")
    with pytest.raises(TextEnvError, match=r"not there\. Pass --base_model"):
        load_agent("run")
    tiny.save("model", "llama", tiny.toy_tokenizer(), spread=0.3)
    for command in "export run out", "eval --run run", "export run out --base_model model":
        assert main(command.split()) == 2
        assert "are not those that" in capsys.readouterr().err
    assert torch.equal(exported_logits("run", "--base_model", "elsewhere"), expected)
    assert "against" in evaluated(capsys, "--run run --against start --base_model elsewhere")
    assert load_agent("run", base_model="elsewhere").play(tiny.Guess()).turns
    train(resume_from_checkpoint="run", max_steps=3, base_model="elsewhere")
    assert not torch.equal(exported_logits("run"), expected)


def test_an_interrupted_extension_is_not_passed_off_as_its_old_final_model(toy_model, monkeypatch, caplog):
    run = start(toy_model)
    old = exported_logits("run")
    fail_after_step(monkeypatch, 4, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(resume_from_checkpoint="run", max_steps=9)
    assert run.checkpoints == [2, 4]
    assert torch.equal(exported_logits("run"), exported_logits(run.checkpoint(4)))
    assert "latest checkpoint is used, from step 4" in caplog.text
    assert torch.equal(exported_logits("run/final"), old)
    assert "predates its run's extension" in caplog.text


@pytest.mark.parametrize(
    ("change", "is_comparable"),
    [
        (lambda: write_task("self.bonus += 5"), False),
        (lambda: Path("bonus").write_text("3"), False),
        (lambda: Path("game.py").write_text(TASK + "Game.peek = lambda self: 'blue'"), False),
        (lambda: {"temperature": 0.5}, False),
        (lambda: write_task("pass  # Only a comment is new."), True),
        (lambda: {"learning_rate": 1e-3}, True),
    ],
    ids=["reward", "data", "tool", "temperature", "comment", "learning rate"],
)
def test_a_change_that_moves_the_scores_is_not_reported_as_a_gain(toy_model, change, is_comparable, capsys):
    Path("bonus").write_text("0")
    start(toy_model, task_args={"bonus_file": "bonus"}, eval_episodes=30, eval_steps=1, validation_episodes=2)
    flags = changed if isinstance(changed := change(), dict) else {}
    for steps in 3, 4:
        summary = train(resume_from_checkpoint="run", max_steps=steps, **flags).summary
        assert ("difference" in summary, "before" in summary) == (is_comparable, is_comparable)
    output = capsys.readouterr().out
    assert ("will report no gain" in output) != is_comparable
    assert len([line for line in output.splitlines() if "Changed" in line and "max_steps" not in line]) >= 1
    assert Path("run/set-aside/1/before.jsonl").exists() != is_comparable


def test_a_noisy_reward_is_not_mistaken_for_an_edited_one(toy_model):
    write_task("self.bonus += random.random()")
    start(toy_model)
    assert "difference" in train(resume_from_checkpoint="run", max_steps=3).summary


def test_eval_says_that_the_task_was_edited(toy_model, capsys, caplog):
    start(toy_model)
    write_task("self.bonus += 5")
    assert evaluated(capsys, "--run run")["mean"] >= 5
    assert "game.py has been edited since the run" in caplog.text


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) * 2 // 5],
        lambda text: "",
        lambda text: text.replace('"step":2', "\0\0\0"),
        lambda text: text + text,
    ],
    ids=["cut", "empty", "garbled", "doubled"],
)
def test_damaged_metrics_are_repaired_on_resuming(toy_model, damage):
    run = start(toy_model, max_steps=4)
    rewards = [line["reward/mean"] for line in run.metrics]
    file = run.path / "metrics.jsonl"
    file.write_text(damage(file.read_text()))
    for steps in 5, 6:
        train(resume_from_checkpoint="run", max_steps=steps)
    assert [json.loads(line)["step"] for line in file.read_text().splitlines()] == [1, 2, 3, 4, 5, 6]
    assert [line["reward/mean"] for line in run.metrics[:4]] == rewards
    assert main(["view", "run", "--html", "report.html"]) == 0


def test_missing_steps_are_a_finding(toy_model):
    run = start(toy_model, max_steps=4)
    os.truncate(run.path / "metrics.jsonl", (run.path / "metrics.jsonl").stat().st_size * 2 // 5)
    assert "missing_steps" in [finding.kind for finding in run.findings()]


@pytest.mark.parametrize(
    "lost", [["checkpoints/step-000004"], ["checkpoints", "final"], ["summary.json"], []]
)
def test_resuming_deletes_no_result(toy_model, lost):
    run = start(toy_model, max_steps=4, save_steps=2)
    for name in "episodes/mine.jsonl", ".notes.partial", "checkpoints/step-7":
        (run.path / name).write_text(f"{name}\n")
    for name in lost:
        (shutil.rmtree if (run.path / name).is_dir() else os.remove)(run.path / name)
    files = [*run.path.glob("episodes/*"), *run.path.glob("final/*.safetensors"), *run.path.glob("*.*[ln]")]
    results = {file.read_bytes() for file in files if file.name != "config.yaml"}
    train(resume_from_checkpoint="run", max_steps=5, learning_rate=1e-3, save_total_limit=1)
    now = [file.read_bytes() for file in run.path.rglob("*") if file.is_file()]
    assert all(any(content.startswith(result) for content in now) for result in results)
    assert (run.path / "episodes/mine.jsonl").exists()


@pytest.mark.parametrize("max_time", [None, "8h"])
def test_the_final_model_of_a_run_that_was_asked_to_stop_is_kept(toy_model, max_time):
    class Stop(Callback):
        def on_step_end(self, trainer, metrics, episodes):
            trainer.stop()

    run = start(toy_model, callbacks=[Stop()], max_time=max_time, eval_episodes=0)
    weights = (run.final / "model.safetensors").read_bytes()
    assert train(resume_from_checkpoint="run").summary["steps"] == 2
    assert (run.path / "set-aside/1/final/model.safetensors").read_bytes() == weights


def test_a_run_that_starts_again_with_another_model_does_not_use_its_copy_of_the_first(toy_model):
    run = start(str(start(toy_model, "parent", eval_episodes=0).final), use_peft=True, eval_episodes=0)
    for name in "checkpoints", "final":
        shutil.rmtree(run.path / name)
    start(toy_model, use_peft=True, resume_from_checkpoint="auto")
    trained = AutoPeftModelForCausalLM.from_pretrained(run.final)(IDS).logits
    torch.testing.assert_close(exported_logits("run"), trained)


@pytest.mark.parametrize(
    "targets", [["lm_head"], ["embed_tokens"], ["q_proj", "lm_head", "embed_tokens"], None]
)
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
def test_an_export_gives_the_trained_logits_whatever_was_adapted_or_tied(targets, tied):
    model = tiny.save("model", "llama", tiny.toy_tokenizer(), spread=0.1, tie_word_embeddings=tied)
    run = start(model, use_peft=True, lora_target_modules=targets, eval_episodes=0, batch_size=64)
    trained = AutoPeftModelForCausalLM.from_pretrained(run.final)(IDS).logits
    assert (trained - AutoModelForCausalLM.from_pretrained(model)(IDS).logits).abs().max() > 1e-2
    torch.testing.assert_close(exported_logits("run"), trained, atol=1e-4, rtol=0)
    assert json.loads(Path("export/config.json").read_text())["tie_word_embeddings"] == (tied and not targets)


@pytest.mark.skipif(os.name != "posix", reason="it has no permission bits")
def test_saved_files_get_ordinary_permissions(toy_model):
    exported_logits(start(toy_model).path)
    Path("ordinary").touch()
    files = [*Path("export").iterdir(), *Path("run").rglob("*.safetensors"), Path("ordinary")]
    assert len({stat.S_IMODE(file.stat().st_mode) for file in files}) == 1


@pytest.mark.skipif(os.name != "posix", reason="it cannot flush a folder")
def test_the_parent_folder_is_flushed_after_the_rename(monkeypatch):
    flushed = []
    monkeypatch.setattr(
        os, "fsync", lambda file: flushed.append((os.fstat(file).st_ino, Path("saved").exists()))
    )
    with atomic.writing(Path("saved")) as partial:
        partial.mkdir()
    assert flushed[-1] == (Path().stat().st_ino, True)


def test_lora_targets_that_differ_from_an_existing_adapters_are_refused(toy_model):
    start(toy_model, use_peft=True, lora_target_modules=["q_proj", "v_proj"])
    start("run/final", "same", use_peft=True, lora_target_modules=["v_proj", "self_attn.q_proj"])
    for targets in ["q_proj"], ["all-linear"], ["q_proj", "v_proj", "k_proj"]:
        with pytest.raises(TextEnvError, match="has lora_target_modules q_proj v_proj"):
            start("run/final", "other", use_peft=True, lora_target_modules=targets)
    start(toy_model, "all", use_peft=True)
    assert start("all/final", "again", use_peft=True, lora_target_modules=["all-linear"]).finished


@pytest.mark.parametrize("where", ["import", "finish"])
def test_a_task_may_change_the_working_directory(toy_model, in_tmp, where, capsys):
    (sandbox := in_tmp / "sandbox").mkdir()
    move = f"os.chdir({str(sandbox)!r})"
    write_task(move if where == "finish" else "pass")
    Path("game.py").write_text(Path("game.py").read_text() + move * (where == "import"))
    shutil.copytree(toy_model, "model")
    assert start("model", None).summary["steps"] == 2
    for command in (
        "train --task game.py --model_name_or_path model --output_dir run",
        "train --resume_from_checkpoint run --max_steps 3",
        "eval --run run --against model --episodes 2 --output_dir scores",
        "replay scores",
    ):
        os.chdir(in_tmp)
        assert main(command.split()) == 0, capsys.readouterr().err
    assert (Run.open(in_tmp / "run").checkpoints, list(sandbox.iterdir())) == ([2, 3], [])


@pytest.mark.parametrize("from_release_1", [False, True])
def test_a_relative_path_in_the_options_works_from_another_folder(toy_model, in_tmp, from_release_1, capsys):
    Path("bonus").write_text("7")
    config = start(toy_model, task_args={"bonus_file": "bonus"}).path / "config.yaml"
    if from_release_1:
        text = config.read_text().replace(str(in_tmp / "run"), "run")
        config.write_text(text.replace(f"working_directory: {in_tmp}\n", ""))
    (in_tmp / "other").mkdir()
    os.chdir("other")
    assert evaluated(capsys, "--run ../run")["mean"] >= 7
    assert "difference" in train(resume_from_checkpoint="../run", max_steps=3).summary
    assert "task_args" not in capsys.readouterr().out


def test_only_options_that_are_paths_are_relocated(in_tmp):
    for name in "train", "shards":
        (in_tmp / "home" / name).mkdir(parents=True)
    (home := in_tmp / "home").joinpath("shards/a.parquet").touch()
    words = {"split": "train", "decimal": ".", "version": "3.10", "size": 3}
    paths = {"folder": "train", "rows": "shards/*.parquet", "extra": ["shards/a.parquet"]}
    moved = {
        "folder": str(home / "train"),
        "rows": str(home / "shards/*.parquet"),
        "extra": [str(home / "shards/a.parquet")],
    }
    assert task_args_of({"working_directory": str(home), "task_args": words | paths}, home) == words | moved


def test_a_home_folder_is_expanded(toy_model, in_tmp, monkeypatch):
    monkeypatch.setenv("HOME", str(in_tmp / "home"))
    shutil.copytree(toy_model, "home/model")
    start("~/model", "~/run")
    for command in (
        "train --resume_from_checkpoint=~/run --max_steps 3",
        "train --resume_from_checkpoint auto --output_dir=~/run",
        "eval --run=~/run --against=~/model --episodes 2 --output_dir=~/scores",
        "export ~/run ~/export",
    ):
        assert main(command.split()) == 0
    assert {path.name for path in Path("home").iterdir()} == {"model", "run", "scores", "export"}
    assert not Path("~").exists()


@pytest.mark.skipif(os.name != "posix", reason="it has no echo program")
def test_a_subprocess_of_the_task_does_not_spoil_the_json(toy_model, capfd):
    write_task("subprocess.run(['echo', 'noise']); os.write(1, b'noise')")
    assert main(f"eval --task game.py --model_name_or_path {toy_model} --episodes 2 --json".split()) == 0
    output = capfd.readouterr()
    assert (json.loads(output.out)["episodes"], "noise" in output.err) == (2, True)


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="it has no SIGHUP")
@pytest.mark.parametrize(
    ("handler", "status", "saved"), [(signal.SIG_DFL, 129, [3]), (signal.SIG_IGN, 0, [5])]
)
def test_sighup_saves_a_checkpoint_unless_nohup_ignores_it(toy_model, monkeypatch, handler, status, saved):
    write_task()
    fail_after_step(monkeypatch, 3, lambda: signal.raise_signal(signal.SIGHUP))
    previous = signal.signal(signal.SIGHUP, handler)
    ended = main(
        f"train --task game.py --model_name_or_path {toy_model} --output_dir run --max_steps 5".split()
    )
    signal.signal(signal.SIGHUP, previous)
    assert (ended, Run.open("run").checkpoints) == (status, saved)


def test_secrets_reach_no_file_and_are_asked_for_again(toy_model, capsys):
    options = {"db": "postgres://ann:SECRET0123@127.0.0.1/x"}
    run = start(toy_model, task_args=options, judge_key_variable="sk-SECRET0123", report_to="tensorboard")
    with pytest.raises(TextEnvError, match=r"was not stored.*db=postgres://ann:\[hidden\]@"):
        train(resume_from_checkpoint="run", max_steps=3)
    assert "difference" in train(resume_from_checkpoint="run", max_steps=3, task_args=options).summary
    assert not [file for file in Path().rglob("*") if file.is_file() and b"SECRET0123" in file.read_bytes()]

    for file in run.path / "config.yaml", run.final / "text_env.yaml":  # Release 1 stored them.
        file.write_text(file.read_text().replace("ann:[hidden]", "ann:SECRET0123"))
    assert main(["view", "run", "--html", "report.html"]) == main(["export", "run", "export"]) == 0
    assert train(resume_from_checkpoint="run", max_steps=4).summary["steps"] == 4
    assert not [
        file
        for file in (Path("report.html"), *Path("export").iterdir())
        if b"SECRET0123" in file.read_bytes()
    ]
    assert "SECRET0123" not in "".join(capsys.readouterr())


def test_a_notebook_gets_few_lines(toy_model, monkeypatch, capfd):
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    run = start(toy_model, max_steps=40, batch_size=2)
    output = capfd.readouterr()
    assert (output.out.count("\nstep "), output.err) == (10, "")
    assert len(output.out.splitlines()) < 40
    load_agent(run)
    assert capfd.readouterr() == ("", "")
