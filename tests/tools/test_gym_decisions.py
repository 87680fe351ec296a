"""What lets a model learn a Gymnasium environment with default settings."""

import json

import gymnasium
import numpy as np
import pytest
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests.scripts import evaluate_policy
from text_env import Run, TextEnvError
from text_env.cli.main import main
from text_env.records.picture import LABEL, pictures_in
from text_env_tools import gymnasium_task


def started(task, seed=0):
    simulation = task.simulation()
    return simulation, simulation.start(seed)


def test_the_legal_calls_follow_the_action_mask_and_describe_can_see_info():
    task = gymnasium_task("Taxi-v4", describe=lambda state, info: f"{info['action_mask'].tolist()}")
    simulation, opening = started(task)
    mask = json.loads(opening.removeprefix("Observation: "))
    assert 0 in mask
    assert [call.arguments["action"] for call in simulation.legal_calls()] == np.flatnonzero(mask).tolist()
    (episode,) = evaluate_policy(task, "random", eval_episodes=1, max_turns=200)
    assert {reward.value for reward in episode.rewards} == {-1}  # An illegal pick-up would cost 10.
    assert (episode.end, episode.histories[-1].truncated) == ("done", True)


def test_an_episode_that_terminates_is_not_cut_off():
    (episode,) = evaluate_policy(gymnasium_task("CartPole-v1"), "random", eval_episodes=1, max_turns=500)
    assert (episode.end, episode.histories[-1].truncated) == ("done", False)


def test_a_frame_keeps_the_marks_that_only_its_colours_carry():
    task = gymnasium_task("Taxi-v4", render_mode="ansi")
    for seed in range(8):
        simulation, opening = started(task, seed)
        row, column, *_ = simulation.env.unwrapped.decode(simulation.env.unwrapped.s)
        (taxi,) = (line for line in opening.splitlines() if "yellow background" in line)
        assert taxi.endswith(f"at line {row + 2}, character {2 * column + 2}")
        assert "blue" in opening
        assert "magenta" in opening
        assert "\x1b" not in opening


class Panel(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(1)

    def __init__(self, space, mask=None):
        self.action_space, self.info = space, {} if mask is None else {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        return 0, self.info

    def step(self, action):
        return 0, float(np.sum(action)), True, False, self.info


def test_a_mask_of_several_parts_is_followed_and_one_of_another_size_is_refused():
    space = gymnasium.spaces.MultiDiscrete([2, 3])
    simulation, _ = started(gymnasium_task(lambda: Panel(space, (np.array([0, 1]), np.array([1, 0, 1])))))
    assert [call.arguments["action"] for call in simulation.legal_calls()] == [[1, 0], [1, 2]]
    with pytest.raises(TextEnvError, match="has 2 entries"):
        started(gymnasium_task(lambda: Panel(space, [1, 1])))[0].legal_calls()


def test_a_users_discount_by_token_replaces_the_one_by_turn():
    assert "turn_gamma" not in gymnasium_task("CartPole-v1", defaults={"lam": 0.9}).defaults


def train_from_scratch(source, folder):
    (folder / "task.py").write_text(
        f"from text_env_tools import gymnasium_task\ntask = gymnasium_task({source})"
    )
    assert main(["scratch", "--task", "task.py", "--output_dir", "model"]) == 0
    flags = "--max_steps 1 --eval_episodes 0 --num_threads 1 --output_dir run"
    assert main(f"train --task task.py --model_name_or_path model {flags}".split()) == 0
    run = Run.open("run")
    assert (run.metrics[0]["tool/errors"], run.metrics[0]["ends/done"]) == (0, 16)
    assert run.metrics[0]["replay_gap"] < 1e-4
    return run


@pytest.mark.long
def test_a_model_from_scratch_plays_with_default_settings_and_reads_fractions_by_their_size(in_tmp):
    config = train_from_scratch("'CartPole-v1'", in_tmp).config
    assert (config["use_peft"], config["history"], config["batch_turns"]) == (False, 0, 1536)
    tokenizer = AutoTokenizer.from_pretrained("model")
    assert tokenizer.decode(tokenizer.encode(text := "é [1e-05, -12.5]\n\n007")) == text
    embeddings = load_file("model/model.safetensors")["model.embed_tokens.weight"]
    # Random play never meets these values.
    (low,), (near,), (far,) = (embeddings[tokenizer.encode(f", {value}")] for value in ("6.1", "6.2", "0.1"))
    assert (low - near).norm() < (low - far).norm() / 3


@pytest.mark.long
def test_a_continuous_action_stays_within_its_bounds(in_tmp):
    run = train_from_scratch("'Pendulum-v1', max_episode_steps=3", in_tmp)
    torques = [call.arguments["action"][0] for e in run.episodes("step-000001") for call in e.calls]
    assert -2 <= min(torques) < 0 < max(torques) <= 2


@pytest.mark.parametrize(
    ("observation", "text"),
    [
        (np.zeros((40, 50, 3), np.uint8), "50x40"),
        (np.zeros((3, 40, 50), np.uint8), "50x40"),
        (np.zeros((2, 40, 50), np.uint8), "50x4050x40"),
        ({"speed": 2, "view": np.zeros((40, 50), np.uint8)}, 'Observation: {"speed": 2}\nview:50x40'),
        (np.zeros((1, 2, 3), np.uint8), "Observation: [[[0, 0, 0], [0, 0, 0]]]"),
    ],
)
def test_pixels_are_shown_as_pictures(observation, text):
    class Camera(Panel):
        def reset(self, *, seed=None, options=None):
            return observation, {}

    task = gymnasium_task(lambda: Camera(gymnasium.spaces.Discrete(2)))
    (episode,) = evaluate_policy(task, "random", eval_episodes=1)
    assert LABEL.sub(lambda label: label[0].split()[1], episode.openings[0]) == text


def test_rendered_frames_are_shown_and_can_replace_the_observation():
    task = gymnasium_task("CartPole-v1", render_mode="rgb_array", describe=lambda _: "")
    (episode,) = evaluate_policy(task, "random", eval_episodes=1, max_turns=3)
    (first,), (last,) = pictures_in(episode.openings[0]), pictures_in(episode.calls[-1].result)
    assert (episode.openings[0], first.image().size) == (first.label, (600, 400))
    assert last != first
