"""Real processes, over gloo on loopback."""

from contextlib import chdir

import pytest

from tests import resumable
from tests.training import parallel
from tests.training.launching import (
    ENVIRONMENT,
    ROOT,
    as_two_machines,
    assert_same_run,
    assert_same_weights,
    free_port,
    launch,
    results,
    start,
)
from text_env import Run

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("parallel")]


@pytest.fixture(scope="module")
def one(toy_model, tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("one")):
        parallel.everything(toy_model)
    return folder


@pytest.fixture(scope="module")
def two(toy_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    return as_two_machines(folder, "tests.training.parallel", toy_model, "everything", "dying")


@pytest.mark.parametrize("name", parallel.CASES)
def test_two_processes_give_the_episodes_and_weights_of_one(one, two, name):
    assert_same_run(Run.open(one / name), Run.open(two / name))


def test_two_processes_resume_to_the_same_bits(two):
    assert resumable.contents(two / "resumed") == resumable.contents(two / "unbroken")


def test_only_the_first_process_shows_the_run(two):
    assert "1 threads in each of 2 processes" in (two / "output-0").read_text()
    assert "step 1/" not in (two / "output-1").read_text()


@pytest.mark.parametrize("early_stopping", [False, True])
def test_the_legacy_trainer_gives_the_weights_of_one_process_with_the_whole_batch(one, two, early_stopping):
    assert_same_weights(one / f"legacy-{early_stopping}", two / f"legacy-{early_stopping}", 1e-5)
    alone, first, second = (
        result["legacy"][early_stopping] for result in (results(one), results(two), results(two, 1))
    )
    assert first["kl"] == second["kl"] == pytest.approx(alone["kl"], abs=1e-4)
    assert first["tokens"] == alone["tokens"]
    assert (first["tokens"] < 4 * 20) == early_stopping
    assert sorted(first["seen"] + second["seen"]) == list(range(8))


def test_an_error_in_one_process_is_raised_in_all_with_a_checkpoint(two):
    assert results(two)["error"] == f"In process 1: {results(two, 1)['error']}"
    assert "ZeroDivisionError" in results(two)["error"]
    assert Run.open(two / "failed").checkpoints == [2]


def test_the_death_of_one_process_ends_the_other_with_a_checkpoint(two):
    output = (two / "output-0").read_text()
    assert not output.startswith("0 ")
    assert "Another process of this run has stopped" in output
    assert Run.open(two / "died").checkpoints == [2]


@pytest.mark.parametrize("method", ["sum_gradients", "on_update_end"])  # The second defers signals.
def test_a_signal_saves_a_checkpoint_and_ends_the_process_while_another_has_stalled(
    toy_model, tmp_path, method
):
    script = f"from tests.training.parallel import stalling; stalling({str(toy_model)!r}, {method!r})"
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    main, other = (
        start(["-c", script], cwd=tmp_path, env=ENVIRONMENT | shared | {"RANK": rank}) for rank in "01"
    )
    try:
        assert main.wait(240) == 0
        assert other.poll() is None
    finally:
        for process in main, other:
            process.kill()
            process.wait()
    assert Run.open(tmp_path / "run").checkpoints == [2]


@pytest.mark.parametrize("machines", [1, 2])
def test_the_shipped_accelerate_configs_launch_two_processes(one, toy_model, tmp_path, machines):
    config = ROOT / "configs" / ["accelerate-one-machine.yaml", "accelerate-machines.yaml"][machines - 1]
    launcher = ["accelerate.commands.launch", "--config_file", config, "--num_processes", 2]
    launcher += ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    flags = (
        f"--task {resumable.__file__} --model_name_or_path {toy_model} --algorithm grpo --use_peft "
        "--mini_batch_size 7 --output_dir run"
    )
    commands = (
        [*launcher, "--machine_rank", rank, ROOT / "ppo_train.py", *flags.split()] for rank in range(machines)
    )
    ended = launch(tmp_path, *commands)
    assert [status for status, _ in ended] == [0] * machines, ended[0][1][-5000:]
    assert "in each of 2 processes" in ended[0][1]
    assert_same_run(Run.open(one / "grpo"), Run.open(tmp_path / "run"))
