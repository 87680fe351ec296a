"""Servers that are set up wrongly, lose their weights or die."""

import threading
from collections import defaultdict
from itertools import count

import pytest

from tests import resumable, tiny
from tests.server import FakeServer
from tests.trainers import scored_by
from tests.vllm_stand_in import StandIn
from text_env import Callback, Run, TextEnvError, evaluate, train
from text_env.engines.vllm.requirements import Requirements

pytestmark = [pytest.mark.usefixtures("in_tmp"), pytest.mark.long]
BOTH = pytest.mark.parametrize("use_peft", [True, False], ids=["LoRA", "all weights"])


@pytest.fixture
def server(toy_model):
    with StandIn(toy_model) as running:
        yield running


def train_on(*servers, task=tiny.task, **settings):
    urls = [server.url for server in servers]
    defaults = {
        "model_name_or_path": servers[0].folder,
        "output_dir": "run",
        "max_steps": 4,
        "learning_rate": 0.01,
    }
    return train(task, use_vllm=True, vllm_server_base_url=urls, **defaults | settings)


class After(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, trainer, metrics, episodes):
        if metrics["step"] == self.step:
            self.action()


@pytest.mark.parametrize(
    ("options", "settings", "cause", "flag"),
    [
        (
            {"takes_lora": False},
            {"use_peft": True, "lora_r": 12},
            "does not accept LoRA",
            "--max-lora-rank 16",
        ),
        ({"dev_mode": False}, {}, "cannot reload its weights", "VLLM_SERVER_DEV_MODE=1"),
        ({"mode": "raw_logprobs"}, {"temperature": 0.95}, "processed_logprobs", "mode processed_logprobs"),
        ({}, {"top_k": 3}, "raw_logprobs", "mode raw_logprobs"),
        ({"window": 100}, {"max_length": 200}, "contexts of 100 tokens", "--max-model-len 200"),
        ({"key": "secret"}, {}, "VLLM_API_KEY", "--generation-config vllm"),
        ({"dev_mode": False}, {}, "cannot reload its weights", "--gpu-memory-utilization 0.9"),
        (
            {"takes_lora": False},
            {"use_peft": True, "lora_target_modules": ["q_proj", "lm_head"]},
            "does not accept LoRA",
            "--enable-lora-embedding-modules",
        ),
    ],
)
def test_wrong_settings_are_found_at_the_start_with_the_right_command(
    server, in_tmp, options, settings, cause, flag
):
    vars(server).update(options)
    with pytest.raises(TextEnvError, match=f"{cause}.*\nStart it with:\n.*{flag}"):
        train_on(server, **settings)
    assert not list(in_tmp.iterdir())


def test_a_server_that_would_share_the_trainers_gpu_is_told_to_leave_most_of_it():
    requirements = Requirements("model", None, True, None, None, 8, is_on_gpu=True)
    assert "--gpu-memory-utilization 0.3" in requirements.command("http://127.0.0.1:8000")
    assert "--gpu-memory-utilization 0.9" in requirements.command("http://other.invalid:8000")


def test_a_server_is_not_left_paused_by_a_killed_run_or_a_failed_reload(server, monkeypatch):
    server.running.clear()
    train_on(server, max_steps=1, temperature=0.9, vllm_server_timeout=20)
    monkeypatch.setattr(server, "_reload", lambda body: body["missing"])
    with pytest.raises(TextEnvError, match="must be able to read"):
        train_on(server, output_dir="second")
    assert server.running.is_set()


@pytest.mark.parametrize(
    ("architecture", "target", "flag", "noise"),
    [
        ("llama", "lm_head", "--enable-lora-embedding-modules", 0.002),
        ("llama", "embed_tokens", "--enable-lora-embedding-modules", 0),
        ("mixtral", "experts", "--enable-mixed-moe-lora-format", 0),
    ],
)
def test_an_adapter_that_the_server_applies_only_in_part_stops_the_run(architecture, target, flag, noise):
    settings = {"use_peft": True, "lora_target_modules": ["q_proj", target], "max_steps": 2}
    settings["task"] = scored_by(lambda self, episode: len(episode.turns[0].text))
    with StandIn(tiny.save("model", architecture, tiny.toy_tokenizer()), noise=noise) as server:
        with pytest.raises(TextEnvError, match=f"ignores the adapter on .* Restart it with {flag}"):
            train_on(server, output_dir="refused", **settings)
        server.flags = [flag]
        run = train_on(server, **settings)
        assert max(line["replay_gap"] for line in run.metrics) < 1e-4 + 3 * noise
        flags = {"task": tiny.task, "use_vllm": True, "vllm_server_base_url": server.url}
        assert evaluate(run, episodes=2, **flags)["episodes"] == 2


def test_another_kind_of_server_is_refused(toy_model):
    with FakeServer() as other, pytest.raises(TextEnvError, match="does not list its model as vLLM does"):
        train(tiny.task, model=toy_model, use_vllm=True, vllm_server_base_url=other.url)


def test_top_k_works_with_raw_log_probabilities_and_a_key(server, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    server.mode, server.key = "raw_logprobs", "secret"
    assert max(line["replay_gap"] for line in train_on(server, top_k=3).metrics) < 1e-4


def test_the_wrong_model_stops_the_run_before_it_starts(toy_model, tmp_path):
    other = tiny.save(tmp_path / "other", "llama", tiny.toy_tokenizer(), spread=0.13)
    with (
        StandIn(other) as server,
        pytest.raises(TextEnvError, match=r"has the wrong model\. It serves .*other"),
    ):
        train_on(server, model_name_or_path=toy_model, use_peft=True)


@pytest.mark.parametrize("noise", [0, 0.002], ids=["float32", "rounded"])
@pytest.mark.parametrize(
    ("fault", "use_peft", "cause"),
    [
        ("ignores_adapters", True, "the adapter does nothing"),
        ("ignores_reload", False, "did not take the new weights"),
        ("has_stale_cache", True, "prefix cache is stale"),
        ("has_stale_cache", False, "prefix cache is stale"),
    ],
)
def test_weights_that_do_not_arrive_stop_the_run_with_the_cause(server, fault, use_peft, cause, noise):
    vars(server).update({fault: True, "noise": noise})
    with pytest.raises(TextEnvError, match=cause):
        train_on(server, use_peft=use_peft)
    assert Run.open("run").checkpoints == [1]


def test_an_evaluation_finds_an_ignored_adapter_whose_effect_is_within_the_limit_for_rounding(server):
    run = train_on(server, use_peft=True, max_steps=1, learning_rate=3e-4)
    server.noise, flags = 0.0005, {"task": tiny.task, "use_vllm": True, "vllm_server_base_url": server.url}
    assert evaluate(run, episodes=2, **flags)["episodes"] == 2
    server.ignores_adapters = True
    with pytest.raises(TextEnvError, match="the adapter does nothing"):
        evaluate(run, episodes=2, **flags)
    with pytest.raises(TextEnvError, match="4-bit"):
        evaluate(run, load_in_4bit=True, **flags)


def test_an_evaluation_of_all_weights_needs_a_server_that_has_them_or_can_load_them(server):
    run = train_on(server, max_steps=1, eval_episodes=8)
    flags = {"task": tiny.task, "use_vllm": True, "vllm_server_base_url": server.url}
    server.restart()
    assert evaluate(run, **flags)["ends"] == run.summary["after"]["ends"]
    server.dev_mode = False
    with pytest.raises(TextEnvError, match=r"cannot reload weights.\nStart it with:\n  vllm serve .*final"):
        evaluate(run, **flags)


def test_a_server_that_rounds_differently_is_corrected_for_and_raises_no_alarm(server, caplog):
    server.noise = 0.004
    run = train_on(server)
    assert "as in half precision" in caplog.text
    assert all(1e-3 < line["replay_gap"] < 0.01 and line["replay_gap/mean"] for line in run.metrics)
    assert all(line["sampling/importance_sampling_ratio/max"] > 1.001 for line in run.metrics)
    assert "replay_gap" not in [finding.kind for finding in run.findings()]


@BOTH
@pytest.mark.parametrize("keeps_label", [True, False])
def test_a_server_that_restarts_gets_the_weights_again(server, use_peft, keeps_label):
    """It restarts between two steps, and then between two turns, when no request notices."""
    server.keeps_label = keeps_label
    expected = resumable.contents(
        train_on(server, use_peft=use_peft, output_dir="unbroken", batch_size=8, rollout_batch_size=1).path
    )
    server.restart()
    starts = count()

    class Restarting(tiny.Guess):
        def start(self, seed):
            if armed and next(starts) == 11:
                server.restart()
            return super().start(seed)

    armed = []
    callback = After(1, lambda: (server.restart(), armed.append(True)))
    run = train_on(
        server,
        task=tiny.toy_task(Restarting),
        use_peft=use_peft,
        callbacks=[callback],
        batch_size=8,
        rollout_batch_size=1,
    )
    assert next(starts) > 11
    assert resumable.contents(run.path) == expected


@BOTH
def test_a_turn_continues_after_a_restart_in_its_middle(server, use_peft):
    def restart_soon():
        tokens = count()
        server.before_token = lambda: next(tokens) == 25 and server.restart()

    run = train_on(
        server, use_peft=use_peft, max_new_tokens=5, callbacks=[After(1, restart_soon)], max_steps=2
    )
    assert max(line["replay_gap"] for line in run.metrics) < 1e-4


@pytest.mark.parametrize("overlap", [False, True])
def test_a_dead_server_stops_the_run_with_a_checkpoint_that_resumes(server, overlap):
    with pytest.raises(TextEnvError, match=r"has been unavailable for 0\.5 seconds"):
        train_on(server, vllm_server_timeout=0.5, overlap_rollouts=overlap, callbacks=[After(2, server.stop)])
    assert Run.open("run").checkpoints == [2]
    with pytest.raises(TextEnvError, match="stored address is never contacted"):
        train(tiny.task, resume_from_checkpoint="run")
    threading.Timer(0.3, server.start).start()
    run = train(
        tiny.task,
        resume_from_checkpoint="run",
        vllm_server_base_url=f"{server.url}/v1/",
        vllm_server_timeout=60,
    )
    assert [line["step"] for line in run.metrics] == [1, 2, 3, 4]
    server.completions.clear()
    assert evaluate(run, task=tiny.task, episodes=2)["episodes"] == 2
    assert not server.completions


def test_a_lora_run_restores_a_server_that_an_earlier_run_has_changed(server):
    train_on(server, output_dir="first")
    assert train_on(server, use_peft=True).metrics[0]["replay_gap"] < 1e-4
    assert not server.adapters


def test_servers_share_the_episodes_and_an_episode_stays_on_one(toy_model):
    class Numbered(tiny.Guess):
        def start(self, seed):
            super().start(seed)
            return "".join(["Guess.", "?"][int(bit)] + "Guess." for bit in f"{seed % 2**20:020b}")

        def after_turn(self, turn):
            return "Guess."

    with StandIn(toy_model) as first, StandIn(toy_model) as second:
        train_on(first, second, task=tiny.toy_task(Numbered), max_steps=1, max_turns=3)
    servers = defaultdict(list)
    for server in first, second:
        for body in (body for body in server.completions if body["temperature"]):
            servers[tuple(body["prompt"][:40])].append(server.port)
    assert max(map(len, servers.values())) == 3
    assert {frozenset(ports) for ports in servers.values()} == {
        frozenset([first.port]),
        frozenset([second.port]),
    }


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_vllm": True}, "needs vllm_server_base_url"),
        ({"use_vllm": True, "vllm_server_base_url": "host:8000"}, "must look like http://host:8000"),
        ({"overlap_rollouts": True}, "needs use_vllm"),
        (
            {
                "use_vllm": True,
                "vllm_server_base_url": "http://127.0.0.1:1",
                "temperature": 0.7,
                "top_p": 0.9,
            },
            "top_p to 1",
        ),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, cause):
    with pytest.raises(TextEnvError, match=cause):
        train(tiny.task, **settings)
