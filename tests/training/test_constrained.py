"""Training under constraints, with credit by turn, and with a limited history."""

import math
from typing import Literal

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import games, resumable
from tests.trainers import sampled, trainer_of
from tests.vllm_stand_in import StandIn
from text_env import Call, Outcome, Simulation, TextEnvError, evaluate, export, load_agent, tool, train
from text_env.algorithms.actions import contexts_of
from text_env.engines.local import LocalEngine

pytestmark = pytest.mark.usefixtures("in_tmp")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return games.save_model(tmp_path_factory.mktemp("bytes"))


class Dial(Simulation):
    def start(self, seed):
        self.turns = 0
        return "Set it."

    @tool
    def turn(self, side: Literal["up", "down"], far: bool) -> Outcome:
        """Turn the dial."""
        self.turns += 1
        return Outcome(side, self.turns == 2, float(far))


def restricted_logprobs(reference, context, temperature):
    """Normalise the model's own logits over each action's allowed tokens."""
    with torch.no_grad():
        logits = reference(torch.tensor([context.token_ids]), use_cache=False).logits[0] / temperature
    for action, allowed in zip(context.actions, context.allowed, strict=True):
        assert len(allowed) > 1
        row = logits[action - 1]
        yield (row[context.token_ids[action]] - row[list(allowed)].logsumexp(0)).item()


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"dialect": "chat", "temperature": 0.7, "use_peft": True}),
        ("llama", {"fast_path": False, "dialect": "line"}),
        ("gemma2", {"pack_tokens": 16, "entropy_coef": 0.1}),
        ("qwen3_5_text", {}),
    ],
)
@pytest.mark.parametrize("simulation", [games.Board, Dial])
def test_the_rollout_the_update_and_the_reference_normalise_over_the_allowed_tokens(
    architecture, settings, simulation, tmp_path
):
    folder = games.save_model(tmp_path / "model", architecture)
    trainer = trainer_of(folder, games.board_task(simulation), constrain="required", kl_coef=0.1, **settings)
    episodes, metrics = trainer.step()
    reference = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    for episode in episodes:
        assert (episode.end, any(call.error for call in episode.calls)) == ("done", False)
        (context,) = contexts_of(episode)
        expected = list(restricted_logprobs(reference, context, settings.get("temperature", 1)))
        assert sampled(episode) == pytest.approx(expected, abs=1e-4)
    assert metrics["replay_gap"] < 1e-4
    assert abs(metrics["kl/reference"]) < 1e-4
    assert 0 < metrics["entropy"] < math.log(3)
    assert metrics["grad_norm"] > 0


def test_a_turn_with_one_legal_call_has_no_action_and_a_choice_takes_one_pass(model):
    class Two(games.Board):
        def start(self, seed):
            self.free, self.best = ["a1", "b1"], "a1"
            return "Go."

    trainer, passes = trainer_of(model, games.board_task(Two)), []
    trainer.policy.model.register_forward_hook(lambda *_: passes.append(1))
    for episode in trainer.rollouts.for_step(1, 4, 1):
        sources = [segment.source for segment in episode.histories[0].segments]
        assert sources == ["prompt", "forced", "model", "forced", "tool", "forced", "tool"]
    assert len(passes) == 1


@pytest.mark.parametrize("change", [{"speculative": True}, {"run_ahead_steps": 4}])
@pytest.mark.parametrize("simulation", [games.Board, Dial])
def test_drafts_and_running_ahead_do_not_change_constrained_turns(model, change, simulation):
    def texts(**attributes):
        task = games.board_task(simulation, thinking_token_budget=9, constrain="required")
        trainer = trainer_of(model, task)
        engine = trainer.runner.player.engine
        assert isinstance(engine, LocalEngine)
        vars(engine).update(attributes)
        return [episode.histories[0].token_ids for episode in trainer.rollouts.for_step(1, 6, 1)]

    assert texts(**change) == texts()


@pytest.mark.parametrize(
    "settings", [{"turn_gamma": 0.9, "history": 1}, {"algorithm": "grpo", "turn_gamma": 0.9}]
)
@pytest.mark.long
def test_a_constrained_run_with_credit_by_turn_resumes_bit_for_bit(model, settings):
    settings = settings | {"model": model, "batch_turns": 24, "mini_batch_turns": 5, "kl_coef": 0.1}
    whole = train(games.task, output_dir="whole", max_steps=3, **settings)
    train(games.task, output_dir="run", max_steps=1, **settings)
    resumed = train(games.task, resume_from_checkpoint="run", max_steps=3)
    assert resumable.contents(resumed.path) == resumable.contents(whole.path)
    assert [line["turns"] for line in whole.metrics] == [16, *[32 if "algorithm" in settings else 24] * 2]


def test_a_run_cannot_resume_with_the_other_kind_of_credit(model):
    train(games.task, model=model, output_dir="run", max_steps=1)
    with pytest.raises(TextEnvError, match="between credit by token and by turn"):
        train(games.task, resume_from_checkpoint="run", max_steps=2, turn_gamma=0.9)


@pytest.mark.long
def test_worker_processes_give_the_same_episodes(model):
    runs = [
        train(games.task, model=model, output_dir=mode, tool_mode=mode, max_steps=1)
        for mode in ("thread", "process")
    ]
    first, second = (list(run.episodes("step-000001")) for run in runs)
    assert [episode.calls for episode in first] == [episode.calls for episode in second]


def test_a_trained_model_keeps_its_constraints_unless_they_are_turned_off(model):
    run = train(games.task, model=model, max_steps=1, max_new_tokens=40, max_turns=4)
    assert load_agent(run).play(games.Board()).end == "done"
    assert evaluate(run, task=games.task, episodes=4)["ends"] == {"done": 4}
    assert "done" not in evaluate(run, task=games.task, episodes=4, constrain="off")["ends"]
    assert "constrained decoding" in (export(run, "exported") / "README.md").read_text()


def test_vllm_is_refused_for_a_constrained_turn(model):
    with StandIn(model) as server, pytest.raises(TextEnvError, match="--constrain off"):
        train(games.task, model=model, use_vllm=True, vllm_server_base_url=server.url)


class Detour(Simulation):
    """The door that pays at once leads to a loss three turns later."""

    def start(self, seed):
        self.moves = []
        return "0"

    def legal_calls(self):
        return [Call("go", {"door": door}) for door in "xy"]

    @tool
    def go(self, door: str) -> Outcome:
        """Take a door."""
        self.moves.append(door)
        is_greedy, turn = self.moves[0] == "x", len(self.moves)
        return Outcome(f"{turn}{self.moves[0]}", turn == 4, is_greedy * {1: 1, 4: -3}.get(turn, 0))


@pytest.mark.long
def test_ppo_by_turn_learns_a_delayed_cost_and_its_critic_predicts_it(model):
    settings = {"history": 0, "turn_gamma": 0.95, "turn_lam": 0.5, "batch_size": 16, "max_steps": 12}
    metrics = train(games.board_task(Detour), model=model, mini_batch_turns=16, **settings).metrics
    assert metrics[0]["reward/mean"] < -0.5
    assert metrics[-1]["reward/mean"] > -0.2
    assert max(line.get("explained_variance", 0) for line in metrics) > 0.7
