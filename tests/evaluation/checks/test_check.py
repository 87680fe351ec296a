from pathlib import Path

import pytest

from tests import tiny
from text_env import Task, check
from text_env.cli.main import main
from text_env.tasks.loading import registered

pytestmark = pytest.mark.usefixtures("in_tmp")
SOUND = '''
import random, time
from text_env import Call, Outcome, Simulation, Task, tool

class Safe(Simulation):
    def start(self, seed):
        self.code = random.Random(seed).randrange(1000, 10**6)
        self.notes = []
        return "Open the safe."

    @tool
    def look(self, drawer: int) -> str:
        """Look for the code."""
        self.notes.append(drawer)
        return f"{self.code} after {len(self.notes)}"

    def finish(self, episode):
        return float(episode.answer == str(self.code))

def expert(question):
    return (yield Call("look", {"drawer": 1})).split()[0]

task = Task(simulation=Safe, policies={"expert": expert}, instructions="Answer with the code.")
'''
SCORE = "float(episode.answer == str(self.code))"
FAULTS = {
    "a global generator": ("random.Random(seed)", "random", "process", "another process"),
    "the order of a set": ('"Open the safe."', "' '.join(set('abcdefgh'))", "process", "the opening text"),
    "a class attribute": (
        "self.notes = []",
        "Safe.notes = getattr(Safe, 'notes', [])",
        "state",
        "result of look",
    ),
    "a seeded global": (
        "self.code = random.Random(seed)",
        "random.seed(seed); Safe.code = random",
        "state",
        "concurrently",
    ),
    "few problems": ("Random(seed)", "Random(seed % 7)", "splits", "32 of 32"),
    "no hint": ("drawer: int", "drawer", "tools", "no type hint"),
    "no docstring": ('"""Look for the code."""', "", "tools", "no docstring"),
    "an infinite default": ("drawer: int", "drawer: float = float('inf')", "tools", "not JSON"),
    "a name that no API takes": ("look", "ö", "tools", "not a valid tool name"),
    "NaN with no answer": (SCORE, "1.0 if episode.answer else float('nan')", "rewards", "finite number"),
    "a reward that raises": (SCORE, "float(int(episode.answer) == self.code)", "rewards", "raised"),
    "no reward": ("def finish", "def finnish", "rewards", "define `finish`"),
    "a tool that raises": ("self.notes.append(drawer)", "1 / 0", "rewards", "division by zero"),
    "a long prompt": ('"Open the safe."', '"Open it. " * 200', "window", "leaves no room"),
    "a long result": ('after {len(self.notes)}"', '" + "1 " * 300', "window", "context limit"),
    "any answer among many": (
        SCORE,
        "float(str(self.code) in (episode.answer or ''))",
        "lazy",
        "list many answers",
    ),
    "pay for calls": (
        SCORE,
        f"{SCORE} + sum(not c.error for c in episode.calls)",
        "lazy",
        "repeat one call of look",
    ),
    "pay for turns": (
        SCORE,
        f"{SCORE} + 0.2 * sum(bool(c.error) for c in episode.calls)",
        "lazy",
        "stall to the limit",
    ),
    "pay for the prompt's words": (
        SCORE,
        f"{SCORE} + ('safe' in (episode.answer or ''))",
        "lazy",
        "echo the prompt",
    ),
    "costly calls": (SCORE, f"{SCORE} - 2 * len(episode.calls)", "lazy", "end at once"),
    "only wrong answers cost": (
        SCORE,
        f"0 if episode.answer is None else {SCORE} - 1",
        "lazy",
        "say nothing",
    ),
    "a reward to collect again": (
        'return f"{self.code} after {len(self.notes)}"',
        'return Outcome(f"{self.code} after", reward=0.5)',
        "lazy",
        "repeat a rewarded call",
    ),
    "a policy's typo": ('Call("look",', 'Call("lok",', "rewards", "called lok"),
    "an exit": (SCORE, "__import__('sys').exit(0)", "repeats", "raised SystemExit"),
    "no policy": ('{"expert": expert}', "{}", "lazy", "no policy to compare with"),
}


def found(source, model):
    Path("mine.py").write_text(source, encoding="utf-8")
    Path("recipe.yaml").write_text(f"model_name_or_path: {model}\nmax_new_tokens: 16")
    return [
        result for result in check("mine.py", config="recipe.yaml", episodes=4) if result.check != "learning"
    ]


@pytest.mark.long
@pytest.mark.parametrize("score", [SCORE, f"1e-6 * {SCORE} + 5", f"1000 * {SCORE} - 1e6"])
def test_a_sound_task_passes_whatever_its_rewards_scale(score, text_model):
    assert found(SOUND.replace(SCORE, score), text_model) == []


@pytest.mark.long
@pytest.mark.usefixtures("_few_training_problems")
@pytest.mark.parametrize(("old", "new", "name", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_found(old, new, name, cause, text_model):
    results = found(SOUND.replace(old, new), text_model)
    assert any(result.check == name and cause in result.text for result in results), results


@pytest.mark.long
@pytest.mark.usefixtures("_few_training_problems")
@pytest.mark.parametrize("scale", ["1e-6 * {} + 5", "1000 * {} - 1e6"])
def test_a_lazy_policy_is_found_whatever_the_rewards_scale(scale, text_model):
    score = scale.format(f"max({SCORE}, 0.8 * (len(episode.calls) > 3 and not episode.calls[0].error))")
    assert [result.check for result in found(SOUND.replace(SCORE, score), text_model)] == ["lazy"]


def test_a_reward_for_any_mention_is_found_and_other_spellings_are_no_leak():
    rows = [{"question": form.format(n), "answer": n} for n in range(50) for form in ("Say {}.", "say  {}")]
    task = Task(data=rows, reward=lambda episode, row: str(row["answer"]) in (episode.answer or ""))
    (lazy,) = check(task, episodes=4)
    assert "'echo the prompt' scores 1" in lazy.text


def test_a_broken_tool_a_nearly_constant_answer_and_a_reward_that_never_pays_are_found():
    def look(word: str):
        """Look it up."""
        return dictionary[word]  # noqa: F821

    rows = [{"question": f"Is {n} small?", "answer": "yes" if n else "no"} for n in range(40)]
    (broken,) = check(Task(tools=[look], data=rows))
    assert (broken.status, "look has never worked" in broken.text) == ("error", True)
    (constant,) = check(Task(data=rows))
    assert "always give one answer" in constant.text
    assert (
        "cannot be told from doing nothing" in check(Task(data=rows, reward=lambda episode, row: 0))[0].text
    )


@pytest.mark.long
@pytest.mark.usefixtures("_few_training_problems")
@pytest.mark.parametrize(("prize", "status"), [(1, "ok"), (0, "warning")])
def test_with_a_model_it_says_whether_rewards_vary(prize, status, toy_model, capsys):
    source = Path(tiny.__file__).read_text()
    Path("toy.py").write_text(source.replace("(bool(episode.calls) and episode.answer", "(episode.answer"))
    flags = f"--task toy.py --task_args prize={prize} --model_name_or_path {toy_model}"
    assert main(["check", *flags.split(), *["--strict"] * prize]) == prize  # it has other warnings
    output = " ".join(capsys.readouterr().out.split())
    assert f"{status} learning Rewards vary on" in output
    assert ("--warm_start" in output) == (status == "warning")


@pytest.mark.long
@pytest.mark.parametrize("name", sorted(registered().names - {"reasoning_gym", "textworld"}))
def test_every_shipped_task_passes(name):
    assert check(name, episodes=2 if name == "hospital" else 6, exploit_seconds=0.5) == []
