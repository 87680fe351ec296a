import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny
from text_env.cli.main import main
from text_env.config.yaml_file import read_yaml
from text_env.models.loading.source import ModelSource
from text_env.runs.folder import Run

pytestmark = pytest.mark.usefixtures("in_tmp")
ROOT = Path(__file__).parents[2]
TANK = str(Path(__file__).with_name("tank.py"))


def evaluated(capsys, *flags):
    capsys.readouterr()
    assert main(["eval", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.long
def test_the_tank_trains_as_written_under_accelerate_launch(text_model):
    launch = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--num_processes",
        "1",
        ROOT / "ppo_train.py",
    ]
    flags = (
        f"--task {TANK} --max_steps 2 --batch_size 4 --max_new_tokens 8 --eval_episodes 4 --output_dir out"
    )
    done = subprocess.run([*launch, *flags.split(), "--model_name_or_path", text_model], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    output = done.stdout.decode()
    for part in ("step 2/2", "<request><pour>", "before", "after", "text-env eval --run out --against start"):
        assert part in output
    assert "\x1b" not in output
    assert [line["step"] for line in Run.open("out").metrics] == [1, 2]


def test_eval_of_a_run_repeats_its_own_figures_from_any_folder(toy_model, capsys, monkeypatch):
    task = os.path.relpath(tiny.__file__)
    flags = ["--task", task, "--model_name_or_path", os.path.relpath(toy_model), "--eval-episodes=40"]
    assert main(["train", *flags, "--max_steps", "12", "--use_peft", "--output_dir", "out"]) == 0
    summary = Run.open("out").summary
    monkeypatch.chdir("out")
    result = evaluated(capsys, "--run", ".", "--against", "start")
    assert {"episodes", "mean", "ci95", "components", "ends"} <= result.keys()
    assert result.pop("difference") == summary["difference"]
    assert result.pop("against") == summary["before"] | {"name": "start"}
    assert [result.pop(key) for key in ("task", "player", "split")] == [tiny.__file__, "final", "test"]
    assert result == summary["after"] != summary["before"]
    assert evaluated(capsys, "--run", ".", "--against", ".", "--episodes", "9")["difference"] == {
        "pairs": 9,
        "mean": 0,
        "ci95": pytest.approx([0.025 ** (1 / 9) - 1, 1 - 0.025 ** (1 / 9)]),
    }


def test_a_model_is_compared_with_a_scripted_policy(text_model, capsys):
    result = evaluated(capsys, "--model_name_or_path", text_model, "--against", "expert", "--episodes", "3")
    assert (result["mean"], result["against"]["mean"], result["difference"]["mean"]) == (0, 1, -1)


def test_a_runs_config_repeats_the_run(toy_model):
    assert (
        main(["train", "--task", tiny.__file__, "--model_name_or_path", toy_model, "--output_dir", "a"]) == 0
    )
    assert main(["train", "--config", "a/config.yaml", "--output_dir", "b"]) == 0
    assert Path("a/final/model.safetensors").read_bytes() == Path("b/final/model.safetensors").read_bytes()


@pytest.mark.long
def test_tasks_lists_options_and_policies(capsys):
    assert main(["tasks"]) == 0
    output = capsys.readouterr().out
    assert all(part in output for part in ("calculator", "level=single|chained", "policies: expert"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("trian", "Did you mean 'train'?"),
        ("train --learning_rat 1", "Did you mean '--learning_rate'?"),
        ("train --max_steps", "--max_steps: expected one argument"),
        ("train --max_steps lots", "'lots' for max_steps"),
        ("train --batch_size 0", "greater than or equal to 1"),
        ("train --temperature 0", "temperature must be above 0"),
        ("train --dialect chatty", "'request_call'"),
        ("train --config nowhere.yaml", "Cannot read nowhere.yaml"),
        ("train --task calculater", "Did you mean 'calculator'?"),
        ("train --task nowhere.py", "nowhere.py does not exist"),
        ("train --task_args levle=chained", "Did you mean 'level'?"),
        ("train --task_args level=hard", "'single' or 'chained'"),
        ("train --task_args chained", "KEY=VALUE"),
        ("train --model_name_or_path ./no/such/model", "Cannot load the model './no/such/model'"),
        ("train --model_name_or_path .", "Cannot load the model"),
        ("train --model_name_or_path google/flan-t5-small", "not a causal language model"),
        ("train --model_name_or_path MODEL --max_length 20", "no room in a --max_length of 20"),
        ("train --model_name_or_path MODEL --task long.py", "no room in the model's context window of 256"),
        ("train --output_dir .", "already exists"),
        ("eval --task calculator", "Say what to evaluate"),
        ("eval --policy expret", "Did you mean 'expert'?"),
        ("eval --policy expert --episodes 0", "at least 1"),
        ("eval --model_name_or_path MODEL --against start", "needs --run"),
        ("eval --model_name_or_path MODEL --against nobody", "Unknown baseline 'nobody'"),
        ("eval --run nowhere", "not a run folder"),
    ],
)
def test_a_mistake_gives_one_message_before_any_weights_are_loaded(
    arguments, cause, text_model, capsys, monkeypatch
):
    monkeypatch.setattr(ModelSource, "load", lambda *_, **__: pytest.fail("the weights were loaded"))
    Path("long.py").write_text(
        "from text_env import Task\n"
        "task = Task(data=[{'question': f'{n}' + ' so' * 300 * (n == 77), 'answer': n} for n in range(99)])"
    )
    assert main([text_model if word == "MODEL" else word for word in arguments.split()]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("variable", "value", "command", "cause"),
    [
        ("WORLD_SIZE", "2", "eval", "Only train runs in several processes"),
        ("ACCELERATE_USE_DEEPSPEED", "true", "train", "cannot run under deepspeed"),
    ],
)
def test_a_launch_that_is_not_supported_is_refused(variable, value, command, cause, capsys, monkeypatch):
    monkeypatch.setenv(variable, value)
    assert main([command]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.long
def test_help_records_scripted_eval_and_wrong_values_need_no_torch():
    script = (
        "import sys, text_env.runs.folder, text_env.records.transcript\n"
        "from text_env.cli.main import main\n"
        "assert main(['train', '--seed', 'x']) == 2\n"
        "assert main(['--help']) == main(['tasks']) == main(['eval', '--policy', 'expert']) == 0\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_with_no_task_eval_names_the_default_and_check_refuses(capsys):
    assert evaluated(capsys, "--policy", "expert", "--episodes", "2")["task"] == "calculator"
    assert main(["check"]) == 2
    assert "say which task" in capsys.readouterr().err


def test_a_saved_model_is_evaluated_with_its_own_settings(toy_model, capsys, caplog):
    flags = f"--task {tiny.__file__} --model_name_or_path {toy_model} --output_dir run --max_turns 1"
    assert main(["train", *flags.split(), "--eval_episodes", "8"]) == 0
    whole = evaluated(capsys, "--run", "run", "--against", "start")
    for folder in "run/final", "run/checkpoints/step-000002":
        assert evaluated(capsys, "--run", folder, "--against", "start") | {"player": ""} == whole | {
            "player": ""
        }
    assert not caplog.messages
    named = evaluated(capsys, "--task", tiny.__file__, "--model_name_or_path", "run/final", "--episodes", "8")
    assert (named["mean"], named["ends"]) == (whole["mean"], whole["ends"])


def test_an_address_among_stored_task_options_must_be_given_again(capsys):
    Path("far.py").write_text(
        "from tests import tiny\ndef task(url: str): return tiny.Task(simulation=tiny.Guess, "
        "policies={'idle': lambda _: (yield 'red<submit>')})"
    )
    address = "--task_args", "url=http://127.0.0.1/unused"
    evaluated(
        capsys, "--task", "far.py", *address, "--policy", "idle", "--output_dir", "run", "--episodes", "2"
    )
    for command in "replay run", "eval --run run --policy idle":
        assert main(command.split()) == 2
        assert "A stored address is never contacted" in capsys.readouterr().err
        assert main([*command.split(), *address]) == 0
    assert evaluated(capsys, "--run", "run", "--task", "calculator", "--policy", "expert")["mean"] == 1


def test_an_export_follows_a_link_and_spares_the_working_folder(toy_model, monkeypatch, capsys):
    assert (
        main(["train", "--task", tiny.__file__, "--model_name_or_path", toy_model, "--output_dir", "run"])
        == 0
    )
    for name in "target", "empty":
        Path(name).mkdir()
    Path("link").symlink_to("target")
    assert main(["export", "run", "link"]) == 0
    assert (Path("link").is_symlink(), Path("target/model.safetensors").is_file()) == (True, True)
    monkeypatch.chdir("empty")
    assert main(["export", "../run", "."]) == 2
    assert "cannot be the working directory" in capsys.readouterr().err


def test_an_export_keeps_a_registered_task_unless_an_option_is_a_path(capsys):
    flags = "--task forecast --task_args cases=40"
    assert main(["scratch", *flags.split(), "--width", "32", "--layers", "1", "--output_dir", "model"]) == 0
    flags += " --model_name_or_path ./model --output_dir run --max_steps 1 --batch_size 2"
    flags += " --max_turns 1 --max_new_tokens 4 --eval_episodes 4"
    assert main(["train", *flags.split()]) == 0
    assert main(["export", "run", "kept"]) == 0
    config = read_yaml("kept/text_env.yaml")
    assert (config["task"], config["task_args"]) == ("forecast", Run.open("run").config["task_args"])
    assert evaluated(capsys, "--run", "kept")["task"] == "forecast"

    Path("run/final/text_env.yaml").write_text(json.dumps(config | {"task_args": {"source": "/home/mine"}}))
    assert main(["export", "run", "bare"]) == 0
    assert "/home/mine" not in Path("bare/text_env.yaml").read_text()
    assert main(["eval", "--run", "bare"]) == 2
    assert "Pass --task, with any --task_args" in capsys.readouterr().err


def test_a_project_with_a_config_file_of_its_own_is_no_run(toy_model, capsys):
    shutil.copy(tiny.__file__, "toy.py")
    assert main(["train", "--task", "toy.py", "--model_name_or_path", toy_model, "--output_dir", "run"]) == 0
    shutil.copytree("run/final", "model")
    Path("config.yaml").write_text("colour: red")
    assert evaluated(capsys, "--run", "model", "--episodes", "2")["episodes"] == 2


@pytest.mark.parametrize("command", ["train", "eval", "check", "play", "replay", "export", "scratch"])
def test_help_begins_with_the_common_flags_and_has_real_placeholders(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    text = capsys.readouterr().out
    titles = re.findall(r"^(\S.*):$", text, re.M)
    assert titles[0] == "Common options"
    assert not re.search(r"--\w+ \[?X\b", text)
    if command == "train":
        assert {"PPO and GRPO", "LoRA", "Checkpoints"} <= set(titles)
        assert text.index("--output_dir DIR") < text.index(titles[1] + ":")
