import pytest

from tests.programs import ask
from tests.scripts import call, first_difference, play, play_problems, scripted
from tests.trainers import trainer_of
from text_env import (
    Call,
    Outcome,
    Problem,
    Simulation,
    Task,
    TaskMix,
    TextEnvError,
    WorstCase,
    evaluate,
    tool,
)
from text_env.algorithms.actions import rewards_by_action
from text_env.config.settings import PlaySettings
from text_env.evaluation.replay import scores_have_changed

TURNS = 6
ROWS = [{"question": str(number), "answer": number} for number in range(4)]


class Corridor(Simulation):
    """The goal is three steps away, and each step costs 1."""

    def start(self, seed):
        self.steps = 0
        return str(seed)

    @tool
    def step(self) -> Outcome:
        """Walk on."""
        self.steps += 1
        return Outcome("On.", done=self.steps == 3, reward=self.step_reward)

    step_reward = -1


class Billed(Corridor):
    """The steps are paid for at the end."""

    step_reward = None

    def finish(self, episode):
        return -self.steps


class Paid(Corridor):
    step_reward = 1


def walk(_):
    while True:
        yield Call("step")


def give_up(_):
    return "I give up."
    yield


def babble(_):
    yield "Lovely weather."


def stall(_):
    while True:
        yield Call("no_such_tool")


def leave_late(_):
    yield Call("step")
    yield Call("step")


def stall_late(_):
    yield Call("step")
    yield Call("step")
    while True:
        yield Call("stop")


FAILURES = give_up, babble, stall, leave_late, stall_late


def side_by_side(task, *policies, **settings):
    """Play each policy on a problem of its own, whose text is the policy's index."""
    problems = [Problem("train", seed) for seed in range(len(policies))]
    player = scripted(lambda text: policies[int(text)](text))
    return play_problems(task, player, problems, max_turns=TURNS, **settings)


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("simulation", [Corridor, Billed, lambda: Corridor()])
def test_a_failure_scores_below_playing_on_even_if_it_is_evaluated_alone(simulation, failure):
    task = Task(simulation=simulation, policies={"walk": walk, "fail": failure})
    good, bad = (evaluate(task, policy=name, episodes=2, max_turns=TURNS) for name in task.policies)
    assert (good["mean"], good["components"]) == (-3, {"reward": -3})
    assert bad["mean"] < -3
    assert bad["components"]["unfinished"] < 0


def test_each_turn_that_was_not_played_costs_the_worst_turn_and_the_ending_is_charged_too():
    quitter, walker, late = side_by_side(Task(simulation=Corridor), give_up, walk, stall_late)
    assert (quitter.components, walker.score) == ({"unfinished": -6 - 2}, -3)
    assert late.components == {"reward": -2, "unfinished": pytest.approx(-4 - (1 + 4 / 6))}
    assert [reward.turn for reward in late.rewards] == [0, 1, 2, 3, 4, 5, None]
    assert quitter.histories[0].reward == -8


@pytest.mark.parametrize("at_once", [1, 2, 64])
def test_the_charge_does_not_depend_on_the_rollout_batch(at_once):
    episodes = side_by_side(Task(simulation=Corridor), babble, babble, walk, rollout_batch_size=at_once)
    assert [episode.score for episode in episodes] == [-8, -8, -3]


def test_scores_without_negative_rewards_do_not_change():
    episodes = side_by_side(Task(simulation=Paid), walk, *FAILURES)
    assert [episode.score for episode in episodes] == [3, 0, 0, 0, 2, 2]


def test_only_an_answer_that_earns_something_replaces_the_simulations_own_ending():
    class Quiz(Corridor):
        def finish(self, episode):
            return float(episode.answer == "right")

    def right(_):
        return "right"
        yield

    episodes = side_by_side(Task(simulation=Quiz), walk, right, give_up, babble)
    assert [episode.score for episode in episodes] == [-3, 1, -8, -8]


class Bonus(Corridor):
    def finish(self, episode):
        return {"no_damage": 0.5}


class Endless(Corridor):
    def step(self):
        return Outcome("On.", reward=-1)

    def finish(self, episode):
        return 0.0


class EndlessBill(Billed):
    def step(self):
        self.steps += 1


@pytest.mark.parametrize(
    "options",
    [
        {"simulation": Bonus},
        {"simulation": Endless},
        {"simulation": EndlessBill},
        {"simulation": Corridor, "reward_funcs": lambda completions, **_: [0.0] * len(completions)},
        {"simulation": Corridor, "answer_keyword": "Result="},
    ],
)
def test_giving_up_at_once_never_pays_whatever_else_the_task_rewards(options):
    quitter, walker = side_by_side(Task(**options), give_up, walk)
    assert quitter.score <= walker.score
    assert "unfinished" not in walker.components


def test_stalling_with_a_free_call_does_not_pay():
    class Lit(Corridor):
        @tool
        def look(self) -> str:
            """Look around."""
            return "A corridor."

    def gaze(_):
        while True:
            yield Call("look")

    gazer, walker = side_by_side(Task(simulation=Lit), gaze, walk)
    assert gazer.score < walker.score == -3


def test_surviving_to_the_limit_is_no_failure():
    class Ledge(Corridor):
        def step(self):
            return Outcome(
                "On.",
                done=self.falls and self.steps == 3,
                reward=-1 if self.falls and self.steps == 3 else None,
            )

        def after_turn(self, turn):
            self.steps += 1

        def start(self, seed):
            self.falls = seed == 0
            return super().start(seed)

    assert [episode.score for episode in side_by_side(Task(simulation=Ledge), walk, walk)] == [-1, 0]


def test_a_mistake_costs_its_share_of_what_failing_could_save_and_not_of_a_fixed_cost():
    class Rent(EndlessBill):
        def finish(self, episode):
            return -60 - self.steps

    def slip(_):
        yield Call("no_such_tool")
        yield from walk(_)

    assert [episode.score for episode in side_by_side(Task(simulation=Rent), walk, slip)] == pytest.approx(
        [-66, -65 - 1 / 6]
    )


def test_early_failures_of_an_evaluation_are_charged_like_later_ones():
    episodes = side_by_side(Task(simulation=Corridor), *[babble] * 40, walk, babble)
    assert {episode.score for episode in episodes} == {-8, -3}


def test_quitting_does_not_escape_a_bill_even_if_no_episode_is_finished():
    def walk_then_babble(_):
        yield Call("step")
        yield Call("step")
        yield "Lovely weather."

    early, late = side_by_side(Task(simulation=Billed), babble, walk_then_babble)
    assert early.score < late.score


def test_an_answer_is_no_failure_where_nothing_else_ends_the_episode():
    episodes = side_by_side(Task(simulation=EndlessBill), leave_late, walk)
    assert [(episode.end, episode.score) for episode in episodes] == [("answer", -2), ("max_turns", -6)]


def test_filling_the_context_is_a_failure(gpt2_tokenizer):
    def ramble(text):
        yield "a " * 200 * int(text) + call("step")
        yield from (Call("step") for _ in range(2))

    player = scripted(ramble, gpt2_tokenizer)
    problems = [Problem("train", 0), Problem("train", 1)]
    short, long = play_problems(Task(simulation=Corridor, prompt=""), player, problems, max_length=150)
    assert (short.score, long.end) == (-3, "max_length")
    assert long.score < -3


def test_a_call_that_times_out_is_a_failure():
    class Slow(Corridor):
        @tool
        def hang(self) -> str:
            """Never return."""
            while True:
                pass

    def hang(_):
        yield Call("hang")

    hung, walker = side_by_side(Task(simulation=Slow), hang, walk, tool_timeout=0.5)
    assert (hung.end, hung.score, walker.score) == ("timeout", -8, -3)


def test_a_declared_worst_case_needs_no_other_episode():
    class Declared(Corridor):
        worst_case = classmethod(lambda cls: WorstCase(turn=-5))

    episode = play(Task(simulation=Declared), call("step"), max_turns=TURNS)
    assert episode.components == {"reward": -1, "unfinished": -25}
    Declared.worst_case = classmethod(lambda cls: WorstCase())
    assert play(Task(simulation=Declared), call("step")).components == {"reward": -1}
    Declared.worst_case = classmethod(lambda cls: -5)
    with pytest.raises(TextEnvError, match=r"must return a text_env\.WorstCase"):
        play(Task(simulation=Declared))


def test_giving_no_answer_to_a_question_does_not_escape_a_negative_reward():
    task = Task(data=ROWS, reward=lambda episode, row: -1.0 if episode.answer else 0.0)
    wrong, silent = side_by_side(task, give_up, babble)
    assert (wrong.score, silent.score) == (-1, pytest.approx(-(1 + 5 / 6)))


def test_a_reward_that_already_punishes_a_missing_answer_is_left_alone():
    task = Task(data=ROWS, reward=lambda episode, row: -1.0)
    assert [episode.score for episode in side_by_side(task, give_up, babble)] == [-1, -1]


def test_a_program_that_is_cut_off_scores_below_one_that_returns_a_negative_reward():
    def program(row, llm):
        while "give up" not in ask(llm, row["question"]).choices[0].message.content:
            pass
        return -2

    def go_on(_):
        return "More."
        yield

    def policy(text):
        return (go_on if "1" in str(text) else give_up)(text)

    problems = [Problem("train", 0), Problem("train", 1)]
    task = Task(rollout=program, data=ROWS)
    returned, cut_off = play_problems(task, scripted(policy), problems, max_turns=2)
    assert (returned.score, cut_off.end) == (-2, "max_turns")
    assert cut_off.score <= -2


def test_each_task_of_a_mix_has_its_own_worst_case():
    policies = {"walk": walk, "babble": babble}
    mix = TaskMix({kind.__name__: Task(simulation=kind, policies=policies) for kind in (Corridor, Paid)})
    result = evaluate(mix, policy="babble", episodes=4, max_turns=TURNS)
    assert {name: task["mean"] for name, task in result["tasks"].items()} == {"Corridor": -8, "Paid": 0}


def test_a_broken_policy_does_not_stop_an_evaluation_of_another():
    def broken(_):
        raise KeyError
        yield

    task = Task(simulation=Corridor, policies={"broken": broken, "walk": walk, "babble": babble})
    assert evaluate(task, policy="babble", episodes=2, max_turns=TURNS)["mean"] == -8


def test_a_charged_episode_replays():
    task = Task(simulation=Corridor)
    for episode in side_by_side(task, walk, *FAILURES):
        assert first_difference(task, PlaySettings.from_flat({}), episode) is None


@pytest.mark.parametrize(("simulation", "has_changed"), [(Corridor, True), (Paid, False)])
def test_the_scores_of_an_earlier_release_are_set_aside_if_they_lack_a_charge(simulation, has_changed):
    task = Task(simulation=simulation)
    episodes = side_by_side(task, leave_late)
    episodes[0].rewards = [reward for reward in episodes[0].rewards if reward.name != "unfinished"]
    task.rules_version = 1
    assert scores_have_changed(task, PlaySettings.from_flat({}), episodes) is has_changed


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_a_model_that_makes_no_valid_call_is_charged_in_training(algorithm, toy_model):
    task = Task(simulation=Corridor, prompt="", policies={"walk": walk})
    trainer = trainer_of(toy_model, task=task, algorithm=algorithm, batch_size=4, max_turns=TURNS)
    episodes, metrics = trainer.step()
    assert metrics["reward/mean"] == metrics["components/unfinished"] == -8
    assert sum(rewards_by_action(episodes[0]).values()) == -8
