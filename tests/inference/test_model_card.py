"""The numbers on a model card."""

import pytest

from tests import tiny
from text_env.config.settings import TrainSettings
from text_env.inference.exporting.model_card import model_card

CONFIG = TrainSettings.from_flat({"max_steps": 50}).to_stored() | {"tools": [], "wording": tiny.task.wording}


def card(**summary):
    return model_card("mine", CONFIG, summary, has_task=True, is_exact=True, dtype="bfloat16", stops=())


def score(mean):
    return {"mean": mean, "ci95": (mean / 2, mean * 2), "episodes": 200, "unscored": 0, "problems": 10}


@pytest.mark.parametrize(
    ("summary", "steps"), [({"steps": 20}, "20"), ({"steps": 20, "final_step": 5}, "5"), ({}, "up to 50")]
)
def test_it_gives_the_steps_that_this_model_took(summary, steps):
    assert f"- Steps: `{steps}, with" in card(**summary)


def test_a_score_from_other_problems_is_not_set_beside_the_models():
    scores = {"before": score(0.1), "after": score(0.4)}
    assert "Before training: 0.100" in card(**scores, difference=score(0.3))
    assert "Before training" not in card(**scores)
    assert "200 episodes on 10 problems" in card(**scores)


def test_small_scores_are_not_rounded_to_zero():
    assert "This model: 0.00020 (95% interval 0.00010 to 0.00040)" in card(after=score(2e-4))
