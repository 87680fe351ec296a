import json
import re
from itertools import islice
from statistics import fmean

import pytest
import yaml

from tests.scripts import evaluate_policy, play_problems, scripted
from text_env import Call, Problem, TextEnvError, evaluate
from text_env.config.settings import PlaySettings
from text_env.tasks.defaults import resolve
from text_env_tools.delegation.jobs import draw_job, job_text
from text_env_tools.delegation.scoring import score
from text_env_tools.delegation.sector import LEVELS, SHIPPED, load_sector
from text_env_tools.delegation.task import task as delegation
from text_env_tools.delegation.team import Team

SECTORS = {
    name: load_sector(SHIPPED / name / "catalog.yaml", SHIPPED / name / "config.yaml")
    for name in ("software", "events")
}
CATALOG = {
    "metadata": {"sector_name": "Farm", "contradiction_pairs": [["vet", 7]], "version": 3},
    "specialists": [
        {"id": "vet", "role": "Animal doctor", "description": "The vet treats sick animals.", "cost": 2},
        {
            "id": 7,
            "role": "Driver",
            "description": "Ploughs the fields",
            "complexity_affinity": "Simple, moderate",
        },
    ],
}
CONFIG = {"sector": {"name": "Farming", "llm_task_model": "big", "task_cache_size": 9}, "training": {"lr": 1}}


def loaded(**options):
    return resolve(PlaySettings, {"task": "delegation", "task_args": options, "tool_timeout": None})


def write_sector(folder, catalog=CATALOG, config=CONFIG):
    (folder / "catalog.yaml").write_text(yaml.safe_dump(catalog), encoding="utf-8-sig", newline="\r\n")
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return str(folder)


@pytest.mark.long
@pytest.mark.parametrize("sector", SECTORS)
@pytest.mark.parametrize("dialect", ["chat", "request_call"])
def test_the_baselines_score_in_the_expected_order(sector, dialect):
    task, settings = loaded(sector=sector)
    settings = settings.replace(dialect=dialect, eval_episodes=100)
    idle, everyone, expert = (
        fmean(episode.score for episode in evaluate_policy(task, name, settings))
        for name in ("idle", "everyone", "expert")
    )
    assert idle <= 0.1
    assert everyone <= expert - 0.3
    assert expert >= 0.85


@pytest.mark.parametrize("sector", SECTORS.values(), ids=SECTORS)
def test_a_text_states_its_jobs_needs_and_order_and_names_no_specialist(sector):
    for seed in range(200):
        job = draw_job(sector, seed, LEVELS[seed % 5])
        text = job_text(sector, job)
        assert len({need.specialist.id for need in job.needs.values()}) == seed % 5 + 1
        stated = re.findall(r"^(\d)\. (.*?)(?: \(after (\d)\))?$", text, re.MULTILINE)
        for (_, wording, after), need in zip(stated, job.needs.values(), strict=True):
            assert wording.lower() in need.specialist.description.lower()
            assert after == str(need.after or "")
        assert not any(
            name.lower() in text.lower() for s in sector.specialists.values() for name in (s.id, s.role)
        )


def until_done(team, number):
    while team.work(team.job.needs[number].specialist, number) != "done":
        team.end_turn()


def job_where(condition, level):
    return next(job for seed in range(999) if condition(job := draw_job(SECTORS["software"], seed, level)))


def test_a_result_is_available_only_in_the_next_turn_and_a_turns_calls_overlap():
    team = Team(job_where(lambda job: job.needs[2].after == 1, "simple"), 0)
    second = team.job.needs[2].specialist
    assert team.work(second, 2) == "blocked"
    assert team.work(second, 2) == "busy"
    team.end_turn()
    until_done(team, 1)
    assert team.work(second, 2) == "blocked"
    team.end_turn()
    assert team.work(second, 2) != "blocked"

    clocks = []
    for numbers in [1], [2], [1, 2]:
        team = Team(team.job, 0)
        for number in numbers:
            team.work(team.job.needs[number].specialist, number)
        team.end_turn()
        clocks.append(team.clock)
    assert clocks[2] == max(clocks[:2])


def test_needs_in_an_open_conflict_earn_nothing_until_they_are_mediated():
    job = job_where(
        lambda job: len(job.conflicts) == 1 and not any(n.after for n in job.needs.values()), "moderate"
    )
    team = Team(job, 0)
    for number in job.needs:
        until_done(team, number)
    team.end_turn()
    assert (score(team)["needs"], score(team)["conflicts"]) == (1 / 3, -0.1)
    assert team.mediate(*job.conflicts[0][::-1])
    assert (score(team)["needs"], score(team)["conflicts"]) == (1, 0)
    assert not team.mediate(*job.conflicts[0])
    assert score(team)["needless"] == -0.1


def test_wrong_calls_are_the_models_mistakes():
    def policy(job):
        yield [Call("retry", {"need": 1}), Call("mediate", {"need": 1, "other": 9})]
        yield Call("delegate", {"need": 1, "specialist": "nobody"})

    task, settings = loaded()
    (episode,) = play_problems(task, scripted(policy), [Problem("test", 0, "atomic")], settings)
    assert ([call.error for call in episode.calls], episode.score) == (["bad_arguments"] * 3, 0)


def test_a_custom_sector_loads_and_its_unknown_keys_are_ignored(tmp_path):
    (tmp_path / "complexity_descriptions.yaml").write_text("atomic: A chore.")
    plan = {"phase1_task_types": ["atomic"], "phase1_advance_threshold": 0.5, "phase_min_episodes": 9}
    task, settings = loaded(sector=write_sector(tmp_path, config=CONFIG | {"curriculum": plan}))
    assert task.defaults["curriculum"] == ["atomic:0.5", "moderate:0.8", "complex,enterprise"]
    assert (task.defaults["curriculum_min_episodes"], task.bank_size, task.writer) == (9, 9, None)
    episodes = evaluate_policy(task, "expert", settings, eval_episodes=20)
    assert "Farming. A chore." in episodes[0].histories[0].text
    assert next(task.problems("train", level="atomic")).identity != episodes[0].problem.identity
    assert any("The … treats sick animals" in episode.histories[0].text for episode in episodes)
    assert fmean(episode.score for episode in episodes) > 0.85


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"specialists": CATALOG["specialists"] * 2}, "two specialists with the id 'vet'"),
        (
            {"specialists": [*CATALOG["specialists"], {"id": "x"}]},
            "specialists number 3, role: Field required",
        ),
    ],
)
def test_an_invalid_catalog_gives_a_clear_error(tmp_path, change, cause):
    with pytest.raises(TextEnvError, match=f"catalog.yaml.*{cause}"):
        loaded(sector=write_sector(tmp_path, CATALOG | change))


def test_a_contradiction_pair_may_be_keywords_and_one_that_matches_nobody_is_reported(tmp_path, caplog):
    pairs = [
        ["Sick animals", "ploughs"],
        ["rye", "wheat"],
        ["vet", "cook"],
        ["sick", "vet"],
        ["vet", "field"],
    ]
    write_sector(tmp_path, CATALOG | {"metadata": {"contradiction_pairs": pairs}})
    sector = load_sector(tmp_path / "catalog.yaml", tmp_path / "config.yaml")
    assert sector.contradiction_pairs == [("vet", "7")]
    assert "[rye, wheat], [vet, cook], [sick, vet], [vet, field]" in caplog.text


def test_ids_stay_as_they_are_written_and_settings_keep_their_types(tmp_path):
    ids = ["007", "7", "no", "on", "3.10", "1_000", "2024-01-31", "1:30"]
    lines = [f"  - {{<<: *shared, id: {name}, description: Does job {name}}}" for name in ids]
    start = [
        "shared: &shared {role: 010, avg_latency_ms: 1e3}",
        "metadata: {contradiction_pairs: [[007, no]]}",
    ]
    (tmp_path / "catalog.yaml").write_text("\n".join([*start, "specialists:", *lines]))
    (tmp_path / "config.yaml").write_text(
        "sector: {name: yes, use_llm_task_generation: no, llm_task_model: null}"
    )
    sector = load_sector(tmp_path / "catalog.yaml", tmp_path / "config.yaml")
    assert (list(sector.specialists), sector.contradiction_pairs) == (ids, [("007", "no")])
    assert (sector.specialists["no"].role, sector.specialists["no"].avg_latency_ms) == ("010", 1000)
    options = sector.options
    assert (sector.name, options.use_llm_task_generation, options.llm_task_model) == ("yes", False, None)


@pytest.mark.parametrize(
    ("phase", "threshold", "warns"), [(2, 1.0, True), (1, 0.98, True), (1, 60, True), (2, 0.9, False)]
)
def test_a_threshold_above_faultless_work_is_reported(tmp_path, caplog, phase, threshold, warns):
    key = f"phase{phase}_advance_threshold"
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"curriculum": {key: threshold}}))
    loaded(config=str(tmp_path / "config.yaml"))
    assert (f"Lower {key}" in caplog.text) == warns


def test_a_models_wording_is_used_only_where_it_fits_the_job_and_names_no_one(server):
    def answer(body):
        jobs = json.loads(body["messages"][1]["content"])["jobs"]
        written = [
            {"brief": "A shop\nopens.", "needs": [f"Please: {need}" for need in job["needs"]]} for job in jobs
        ]
        written[1]["needs"].pop()
        written[2]["brief"] = "Ask the Test Engineer."
        return f"```json\n{json.dumps({'jobs': written})}\n```"

    server.answer = answer
    task, settings = loaded(endpoint=server.url, endpoint_model="big")
    problems = list(islice(task.problems("train"), 5))
    assert server.requests == []
    texts = task.writer(problems)
    assert [text is None for text in texts] == [False, True, True, False, False]
    assert texts[4].startswith("Software delivery. A shop opens.\nNeeds:\n1. Please: ")
    written = Problem("train", problems[4].seed, "enterprise", texts[4])
    (episode,) = play_problems(task, scripted(task.policies["expert"]), [written], settings)
    assert texts[4] in episode.histories[0].text
    assert episode.score > 0.85

    server.answers("Sorry.")
    with pytest.raises(TextEnvError, match="does not list 5 jobs"):
        task.writer(problems)


def test_a_character_writes_the_reports_and_leaves_the_scores_as_they_are():
    plain, spoken = (
        evaluate(delegation(specialists=who), policy="expert", episodes=10) for who in (None, "random")
    )
    assert spoken["mean"] == plain["mean"]
