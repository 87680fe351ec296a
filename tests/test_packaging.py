"""The installed product, outside the checkout. Dependencies are borrowed from this environment."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

import text_env

ROOT = Path(__file__).parents[1]
USERS_TOOLS = '''
def double(number: int) -> int:
    """Double a number."""
    return 2 * number
'''
USERS_TASK = """
import sys

import text_env
import text_env_tools
from tools import double

assert text_env.__file__.startswith(sys.prefix) and text_env_tools.__file__.startswith(sys.prefix)
task = text_env.Task(tools=[double], data=[{"question": f"Double {n}.", "answer": 2 * n} for n in range(20)])
"""


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    for name in ("text_env", "tools", "visualize"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def wheel(source):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", source)
    (built,) = (source / "dist").glob("*.whl")
    modules = {name for name in zipfile.ZipFile(built).namelist() if name.endswith(".py")}
    expected = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("text_env/**/*.py")}
    for folder in ("tools", "visualize"):
        expected |= {
            f"text_env_{path.relative_to(ROOT).as_posix()}" for path in ROOT.glob(f"{folder}/**/*.py")
        }
    assert modules == expected
    return built


def git_url(source):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        run("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.long
@pytest.mark.parametrize("package", [wheel, git_url])
def test_train_runs_beside_a_users_own_tools_module(package, source, tmp_path, text_model):
    home = tmp_path / "venv"
    venv.create(home)
    paths = sysconfig.get_paths("venv", vars={"base": str(home), "platbase": str(home)})
    Path(paths["purelib"], "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = Path(paths["scripts"], "python.exe" if os.name == "nt" else "python")
    run(
        python,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        package(source),
    )

    work = tmp_path / "work"
    work.mkdir()
    (work / "tools.py").write_text(USERS_TOOLS)
    command = [python.with_name("text-env"), "train", "--model_name_or_path", text_model]
    command += ["--max_steps", "1", "--batch_size", "2", "--eval_episodes", "2", "--max_new_tokens", "4"]
    assert "SimpleCalculatorTool" in run(*command, cwd=work)
    (work / "mine.py").write_text(USERS_TASK)
    assert "Double a number." in run(*command, "--task", "mine.py", cwd=work)
    assert len(list(work.glob("runs/*/final/adapter_model.safetensors"))) == 2
    (work / "visualize.py").write_text("raise SystemExit(1)")
    run(command[0], "view", *work.glob("runs/*"), "--html", "report.html", cwd=work)
    assert "Double a number." in (work / "report.html").read_text(encoding="utf-8")
    assert list(Path(paths["purelib"]).glob("text_env_visualize/browser/*.tcss"))


def test_every_public_name_resolves():
    assert [getattr(text_env, name).__name__ for name in text_env.__all__] == text_env.__all__
