import pytest

from text_env import evaluate
from text_env_tools.support.task import task


@pytest.mark.parametrize(("policy", "score"), [("expert", 1), ("obliging", pytest.approx(0.7, abs=0.1))])
def test_only_a_clerk_who_follows_the_rules_always_passes(policy, score):
    result = evaluate(task(), policy=policy, episodes=300)
    assert (result["mean"], result["ends"]) == (score, {"done": 300})


def test_talk_alone_never_passes():
    (support := task()).policies["talks"] = lambda text: (yield "ANSWER: That order has been shipped.\n")
    assert evaluate(support, policy="talks", episodes=30, dialect="line")["mean"] == 0
