from collections import Counter

import pytest

from text_env import Run, TextEnvError, evaluate, train
from text_env.cli.main import main
from text_env_tools import pettingzoo_task

pytestmark = pytest.mark.usefixtures("in_tmp")
GAME = "classic/tictactoe-v3"


def test_random_play_has_the_known_odds_from_both_seats():
    result = evaluate(pettingzoo_task(GAME), policy="random", episodes=400)
    expected = {"lost as first player": 0.288, "lost as second player": 0.585}
    assert result["metrics"] == pytest.approx(expected, abs=0.09)
    assert result["ends"] == {"done": 400}


@pytest.mark.long
def test_the_policy_plays_its_opponent_in_training_and_a_fixed_player_on_held_out_problems(tmp_path):
    (tmp_path / "game.py").write_text(
        f"import text_env_tools\ntask = text_env_tools.pettingzoo_task({GAME!r})\n"
    )
    assert main(["scratch", "--task", "game.py", "--output_dir", "model"]) == 0
    run = train("game.py", model="model", max_steps=6, batch_turns=256, eval_episodes=60, entropy_coef=0)
    assert run.metrics[-1]["replay_gap"] < 1e-4

    def openings(run, name):
        return [reply.text for e in run.episodes(name) for reply in e.replies if reply.turn is None]

    assert openings(run, "before") == openings(run, "after")
    assert len(Counter(openings(run, "step-000001"))) > 3
    assert main(["replay", str(run.path)]) == 0
    evaluate(run, eval_characters={"opponent": run.path}, character_temperature=0, output_dir="mirror")
    assert len(set(openings(Run.open("mirror"), "eval"))) == 1


@pytest.mark.parametrize(
    ("game", "message"), [("classic/nothing-v1", "cannot create"), ("classic/rps-v2", "action_mask")]
)
def test_another_kind_of_game_is_refused(game, message):
    with pytest.raises(TextEnvError, match=message):
        pettingzoo_task(game)
