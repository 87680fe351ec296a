import json
import re
import runpy
from pathlib import Path

import pytest

import text_env
from tests import chat, tiny
from tests.scripts import play_problems, play_seeded, scripted
from tests.trainers import scored_by, trainer_of
from text_env import Call, Problem, Run, Task
from text_env.cli.main import main
from text_env.engines.engine import GenerationRequest
from text_env.engines.local import LocalEngine
from text_env.models.policy import Policy

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"]
PAGES += sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))
EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tasks.md").read_text("utf-8"), re.S)


@pytest.mark.parametrize("example", EXAMPLES, ids=["questions", "simulation", "rows", "mix"])
def test_the_manuals_task_files_train(example, text_model, in_tmp):
    Path("tank.py").write_text(EXAMPLES[1])
    Path("tickets.csv").write_text("ticket,team\nI paid twice,billing\nIt crashes,support\n")
    Path("mine.py").write_text(example)
    flags = "--max_steps 1 --batch_size 2 --max_new_tokens 4 --eval_episodes 2 --model_name_or_path"
    assert main(["train", "--task", "mine.py", *flags.split(), text_model]) == 0


@pytest.mark.parametrize(("target", "mean"), [(12, 1), (40, 0)])
def test_the_manuals_policy_fills_the_tank_where_its_turns_allow(target, mean, in_tmp, capsys):
    Path("tank.py").write_text(EXAMPLES[1])
    assert main(f"eval --task tank.py --policy careful --task_args target={target} --json".split()) == 0
    assert json.loads(capsys.readouterr().out)["mean"] == mean


@pytest.mark.parametrize(("extra_litres", "score"), [(0, 1), (1, 0)])
def test_the_readmes_tank_pays_for_doing_as_its_example_does(extra_litres, score, in_tmp):
    readme = (ROOT / "README.md").read_text("utf-8")
    Path("tank.py").write_text(re.search(r"```python\n(# tank.py.*?)```", readme, re.S)[1])

    def policy(_opening):
        result = yield "<request><pour>10<call>"
        yield f"<request><pour>{int(result.split()[-1]) + extra_litres}<call>"

    (episode,) = play_problems(runpy.run_path("tank.py")["task"], scripted(policy), [Problem("test", 5)])
    assert (episode.end, episode.score) == ("done", score)


@pytest.mark.long
def test_the_tutorial_runs_from_its_first_file_to_its_last(in_tmp, capsys, monkeypatch):
    text = (ROOT / "docs/your-own-task.md").read_text("utf-8")
    files = re.findall(
        r"`([\w.]+\.(?:py|csv|yaml))`(?:(?!```).)*?```(?:python|csv|yaml)\n(.*?)```", text, re.S
    )
    assert [name for name, _ in files] == ["questions.csv", "tanks.py", "clinic.py", "use.py"]
    for name, content in files:
        Path(name).write_text(content)
    less = {
        "train": "--max_steps 2 --batch_size 16 --eval_episodes 8",
        "check": "--strict",
    }
    for line in re.findall(r"^text-env (?!\w+ --config lora)(.*)", text, re.M):
        words = line.split()
        assert main([*words, *less.get(words[0], "").split()]) == 0, capsys.readouterr().out

    monkeypatch.syspath_prepend(in_tmp)
    used, stored = runpy.run_path("use.py")["episode"], next(Run.open("runs/greedy").episodes("eval"))
    assert used.calls
    assert (used.histories[0].token_ids, used.score) == (stored.histories[0].token_ids, stored.score)


def test_the_example_of_an_agent_program_trains(in_tmp):
    page = (ROOT / "docs/agents.md").read_text("utf-8")
    Path("my_agent.py").write_text(*re.findall(r"```python\n(.*?)```", page, re.S))
    model = tiny.save("model", "qwen3", chat.tokenizer("smollm2"))
    run = text_env.train(
        "my_agent.py", model=model, max_steps=1, batch_size=2, max_new_tokens=2, eval_episodes=2
    )
    assert run.metrics[0]["program/requests"] == 1


def test_the_example_of_a_loaded_model_runs(text_model, in_tmp):
    page = (ROOT / "docs/extending.md").read_text("utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.S)
    example = example.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', repr(text_model))
    example = example.replace("model=model", "model=model, max_new_tokens=4, batch_size=2, eval_episodes=2")
    exec(example.replace("> 0.9", "> -1").replace("episodes=50", "episodes=2"), names := {})
    assert len(names["run"].metrics) == 1
    assert Path("models/calculator/model.safetensors").exists()


def test_the_api_page_lists_every_public_name_and_only_members_that_exist():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    rows = dict(re.findall(r"^\| `(\w+)` \|([^|]*)\|", page, re.M))
    assert sorted(rows) == sorted(text_env.__all__)
    made = {
        "Task": text_env.Task(simulation=text_env.Simulation),
        "Endpoint": text_env.Endpoint("http://127.0.0.1/v1", "name"),
        "TextHistory": text_env.TextHistory("a", [1]),
    }
    for name, members in rows.items():
        owner = made.get(name, getattr(text_env, name))
        assert set(re.findall(r"\w+", members)) <= {*dir(owner), *getattr(owner, "__annotations__", ())}, name


def test_the_settings_page_is_up_to_date():
    generated = runpy.run_path(str(ROOT / "docs/settings.py"))["page"]()
    assert (ROOT / "docs/settings.md").read_text("utf-8") == generated, "Run: python docs/settings.py"


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.S | re.M)


def anchors_of(page):
    """Return the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_every_relative_link_and_anchor_resolves(name):
    page, broken = ROOT / name, []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


@pytest.fixture(scope="module")
def contributed():
    """The classes that the examples in CONTRIBUTING.md define."""
    names, text = {}, (ROOT / "CONTRIBUTING.md").read_text("utf-8")
    for example in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(example, names)
    return names


def test_the_example_dialect_plays_an_episode(contributed):
    def policy(_question):
        return (yield Call("upper", "a"))

    task = Task(tools={"upper": lambda text: text.upper()}, data=[{"question": q, "answer": 1} for q in "AB"])
    (episode,) = play_seeded(task, scripted(policy), [Problem("train", 0)], [0], contributed["Shell"]())
    assert (episode.histories[0].text, episode.answer) == ("Commands: upper\nA\n$ upper a\nA\nA\n", "A")


def test_the_example_algorithm_trains(contributed, toy_model):
    trainer = trainer_of(toy_model, scored_by(lambda self, episode: len(episode.calls)), batch_size=64)
    trainer.algorithm = contributed["AboveAverage"]()
    rewards = [trainer.step()[1]["reward/mean"] for _ in range(8)]
    assert rewards[0] < 0.5 < 1 < rewards[-1]


def test_the_example_engine_agrees_with_the_local_one(contributed):
    policy = Policy(tiny.model("llama").double())
    requests = [GenerationRequest([1, 2, seed], 9, seed=(seed,)) for seed in range(3)]
    simple, local = (kind(policy).generate(requests) for kind in (contributed["SimpleEngine"], LocalEngine))
    assert [generation.token_ids for generation in simple] == [generation.token_ids for generation in local]


@pytest.mark.parametrize("name", ["shop", "tic_tac_toe", "sums"])
def test_the_manuals_tasks_with_other_models_are_short_and_train(name, in_tmp):
    page = (ROOT / "docs/characters.md").read_text("utf-8")
    Path("mine.py").write_text(code := re.search(rf"```python\n# {name}.py\n(.*?)```", page, re.S)[1])
    assert len(list(filter(None, code.splitlines()))) < 20
    model = tiny.save("model", "llama", chat.tokenizer("qwen2_5"), max_position_embeddings=1024)
    limits = {"max_new_tokens": 64 if name == "tic_tac_toe" else 4, "max_turns": 2, "character_max_tokens": 4}
    teacher = model if name == "sums" else None
    run = text_env.train(
        "mine.py", model=model, teacher_model=teacher, max_steps=1, batch_size=2, eval_episodes=0, **limits
    )
    assert all(bool(episode.replies) == (name != "sums") for episode in run.episodes("step-000001"))
