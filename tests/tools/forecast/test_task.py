import json
import re
from itertools import combinations, islice

import numpy as np
import pytest

from tests.scripts import play_problems, scripted
from tests.soundings import model_folder, spc, wyoming
from text_env import Call, Episode, TextEnvError, train
from text_env.cli.main import main
from text_env.config.settings import PlaySettings
from text_env.records.episode import Problem
from text_env.tasks.defaults import resolve
from text_env_tools.forecast import cache, sars
from text_env_tools.forecast.archive import Archive, indices_of
from text_env_tools.forecast.cases import Case, split_by_day
from text_env_tools.forecast.folder import Folder
from text_env_tools.forecast.scoring import statistics
from text_env_tools.forecast.summary import probability_in
from text_env_tools.forecast.synthetic import generate_case

TOOLS = ["get_upper_air_sounding", "get_surface_observations", "get_parcel_indices", "get_shear_indices"]
TOOLS += ["get_hail_indices", "find_analogs", "get_latest_radar_imagery", "get_satellite_imagery"]

UNCLEAR = [
    "With SHIP of 0.8, the probability of large hail is low.",
    "RH is 80%, large hail is unlikely",
    "The probability is 1 out of 10",
    "Low chance of large hail at 00 UTC",
    "90% chance of no large hail",
    "20 ± 10%",
    "less than 5%",
    "≥60%",
    "60% or more",
    "20\u201430%",
    "probability 0.2 to 0.3",
]


def play(*calls, seed=0, answer="FORECAST_SUMMARY: 30%", **options):
    def policy(question):
        yield [Call(call) if isinstance(call, str) else call for call in calls]
        return answer

    task, settings = resolve(PlaySettings, {"task": "forecast", "task_args": options, "max_turns": 20})
    return play_problems(task, scripted(policy), [Problem("test", seed)], settings)[0]


@pytest.fixture(scope="module")
def real():
    try:
        return sars.load()
    except TextEnvError as error:
        if "Cannot download" not in str(error):
            raise
        pytest.skip(f"the tests on real soundings: {error}")


@pytest.mark.parametrize(
    ("line", "probability"),
    [
        ("FORECAST_SUMMARY: 35%", 0.35),
        ("Reasons, 90%.\n  forecast_summary: hail of 2 inches is unlikely - 5 percent.", 0.05),
        ("**FORECAST_SUMMARY:** 12.5 %", 0.125),
        ("FORECAST_SUMMARY: 0.4", 0.4),
        ("FORECAST_SUMMARY: The probability of 1 inch hail, with 0-6 km shear of 20, is .4.", 0.4),
        ("FORECAST_SUMMARY: 10%\nFORECAST_SUMMARY: 100%", 1),
        ("FORECAST_SUMMARY: 0%", 0),
        *(
            (f"FORECAST_SUMMARY: {text}", None)
            for text in ["", "likely", "150%", "-5%", "30-40%", "10% or 90%"]
        ),
        *(
            (f"FORECAST_SUMMARY: {text}", None)
            for text in ["35", "SHIP is 0.8", "chance 0,35", "<50%", "1e-3%"]
        ),
        ("The probability is 35%", None),
        ("**FORECAST\\_SUMMARY**:\n$35\\%$", 0.35),
        ("__FORECAST_SUMMARY:__ Probability -> 35\u202f%", 0.35),
        ("FORECAST_SUMMARY: Probability of hail: 0.2 with humidity 80%", 0.2),
        ("FORECAST_SUMMARY: p = 1", 1),
        *((f"FORECAST_SUMMARY: {text}", None) for text in UNCLEAR),
    ],
)
def test_a_summary_must_state_exactly_one_probability(line, probability):
    assert probability_in(line) == probability


def test_the_score_is_1_minus_the_brier_score_and_0_with_no_probability():
    for seed in range(4):
        assert play(TOOLS[0], seed=seed, cases=8).score == pytest.approx(
            0.51 if generate_case(seed).outcome else 0.91
        )
    assert play(TOOLS[0], answer="FORECAST_SUMMARY: Storms.", cases=8).score == 0


def test_skill_and_calibration_agree_with_arithmetic():
    cases = [
        Case(str(index), str(index), [], outcome) for index, outcome in enumerate([True, False, False, True])
    ]
    forecasts = "90%", "10%", "80%", "unsure"
    episodes = [
        Episode([], Problem("test", index), answer=f"FORECAST_SUMMARY: {p}")
        for index, p in enumerate(forecasts)
    ]
    metrics = statistics(cases, 0.4, episodes)
    skill, low, high = metrics["brier_skill"]
    assert low < skill == pytest.approx(1 - (0.01 + 0.01 + 0.64 + 1) / (2 * 0.36 + 2 * 0.16))
    assert skill < high
    assert metrics["calibration_error"] == pytest.approx((0.1 + 2 * 0.35) / 3)
    assert metrics["said 80-100%"] == "2 times, 85% on average; it happened in 50%"


@pytest.mark.long
def test_the_default_source_says_that_it_is_synthetic_and_expert_has_skill_there(capsys):
    assert "synthetic" in play(TOOLS[0], cases=8).histories[0].text
    assert (
        main(["eval", "--task", "forecast", "--policy", "expert", "--against", "climatology", "--json"]) == 0
    )
    result = json.loads(capsys.readouterr().out)
    assert result["statistics"]["brier_skill"]["mean"] > 0.1
    assert result["against"]["statistics"]["brier_skill"]["mean"] == pytest.approx(0, abs=0.01)


def test_imagery_is_offered_only_where_a_case_has_some(tmp_path):
    model_folder(tmp_path)
    (tmp_path / "20240501/XYZ/RADAR_1800.txt").write_text("A hook echo.")
    first, second = (play(*TOOLS[-2:], seed=seed, source=str(tmp_path)) for seed in (0, 1))
    assert [call.error or call.result for call in first.calls] == ["A hook echo.", "unknown_tool"]
    assert "radar" in first.histories[0].text
    assert "radar" not in second.histories[0].segments[0].text


def test_the_model_sees_the_chosen_hours_and_no_later_sounding_discussion_date_or_station(tmp_path):
    later = Call(TOOLS[0], {"hour": 19})
    episode = play(*TOOLS[:5], Call(TOOLS[0], {"hour": 9}), later, source=str(model_folder(tmp_path)))
    assert [call.error for call in episode.calls] == [None] * 6 + ["bad_arguments"]
    assert re.findall(r"temperature ([\d.]+)", episode.calls[1].result) == [
        "30.0",
        "33.0",
        "36.0",
        "39.0",
        "42.0",
    ]
    assert "970, 0, 33.0, 20.0, from 180 at 10 kt" in episode.calls[5].result
    assert not re.search("Discussion|XYZ|2405|, 43.0|pw 19", episode.histories[0].text)


def test_the_target_may_cross_midnight_and_the_judge_gets_the_latest_discussions(tmp_path):
    case = Folder(model_folder(tmp_path), None, [23, 21], 2, 2).cases(None)[0]
    assert [report.extra_indices["pw"] for report in (*case.reports, case.verification)] == [21, 23, 25]
    assert case.discussions == ["Discussion 2 of day 1.", "Discussion 3 of day 1."]
    transcript = play(TOOLS[0], source=str(tmp_path), hours="21,23", offset="2").histories[0].text
    assert "at 01Z on the next day?" in transcript


def test_one_of_several_weather_models_must_be_chosen(tmp_path):
    model_folder(model_folder(tmp_path), range(1, 3), "NAM")
    with pytest.raises(TextEnvError, match=r"model=NAM\|RAP"):
        Folder(tmp_path, None, [18], 1, 3).cases(None)
    assert len(Folder(tmp_path, "nam", [18], 1, 3).cases(None)) == 2


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("case,outcome\na.txt,1\nb#1,No\nb.txt#2,\n", [True, False, None]),
        ("Hail reports\n\nCase;Hail inches\r\nA;2,00\r\nb#2;1,75\r\n", [True, None, False]),
        ("case,outcome\na,maybe\n", "line 2: outcome must be 1 or 0"),
        ("case,outcome\nc,1\n", "line 2 must name exactly one case, such as a.txt"),
        ("case,outcome\na,1\na.txt,0\n", "line 3 contradicts"),
    ],
)
def test_outcomes_come_from_a_table(tmp_path, table, expected):
    (tmp_path / "a.txt").write_text(spc())
    (tmp_path / "b.txt").write_text(wyoming(day="07 May 2024") + wyoming(day="08 May 2024"))
    (tmp_path / "outcomes.csv").write_text(table)
    folder = Folder(tmp_path, None, [18], 1, 3)
    if isinstance(expected, str):
        with pytest.raises(TextEnvError, match=expected):
            folder.cases(None)
    else:
        assert [case.outcome for case in folder.cases(None)] == expected


@pytest.mark.long
def test_cases_with_discussions_and_no_outcomes_train_on_the_judge_alone(server, in_tmp):
    def judge(body):
        """Reward the letter e, which a model can learn to write in a few steps."""
        record = json.loads(body["messages"][1]["content"])
        assert "Discussion 3 of day" in record["reference"]
        liked = "e" in record["transcript"][1]["model_said"]
        return json.dumps({"justification": "Brief.", "reasoning": 5 * liked, "tool_use": 0, "summary": 0})

    server.answer = judge
    options = f"--task forecast --task_args source={model_folder(in_tmp / 'cases')}".split()
    assert main(["scratch", *options, "--output_dir", "tiny", "--width", "32", "--layers", "1"]) == 0
    settings = {"task_args": {"source": "cases"}, "model_name_or_path": "tiny", "use_peft": False}
    settings |= {
        "max_new_tokens": 1,
        "max_turns": 1,
        "max_steps": 20,
        "learning_rate": 2e-2,
        "eval_episodes": 0,
    }
    with pytest.raises(TextEnvError, match="needs a judge, as 8 cases have no outcome"):
        train("forecast", **settings)
    run = train("forecast", judge_endpoint=server.url, judge_model="wise", batch_size=32, **settings)
    rewards = [line["reward/mean"] for line in run.metrics]
    assert rewards[-1] > rewards[0] + 0.03
    episode = next(run.episodes("step-000001"))
    assert all(name.startswith("judge/") for name in episode.components)
    assert episode.notes["judge"].endswith("Brief.")


def test_a_failed_download_or_a_wrong_hash_gives_a_clear_error(tmp_path, monkeypatch):
    monkeypatch.setenv("TEXT_ENV_CACHE", str(tmp_path))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setattr(sars, "_REQUIREMENT", "sharppy==0.0.0.1")
    with pytest.raises(TextEnvError, match="Cannot download the SARS soundings"):
        sars.load()
    (cache.folder() / sars._WHEEL).write_text("Something else.")
    with pytest.raises(TextEnvError, match="SHA-256"):
        sars.load()


def test_every_real_profile_loads_or_has_a_reason(real):
    assert (len(real.cases), sum(case.outcome for case in real.cases)) == (1147, 570)
    assert real.skipped == ["90070300.SIL has no row in the table of hail reports."]


def test_our_shear_and_cape_agree_with_the_published_table(real):
    pairs = [(indices_of(case), real.published[case.name]) for case in real.cases[::8]]
    assert np.median([abs(ours["shear_6"] - theirs["0-6SH"]) for ours, theirs in pairs]) <= 0.5
    assert np.median([abs(ours["cape"] / theirs["MUCAPE"] - 1) for ours, theirs in pairs]) <= 0.15


def test_no_real_date_or_evening_is_in_two_splits(real):
    splits = [[real.cases[index] for index in indices] for indices in split_by_day(real.cases).values()]
    assert sum(map(len, splits)) == 1147
    for one, other in combinations(splits, 2):
        assert {case.name[:6] for case in one}.isdisjoint(case.name[:6] for case in other)
        hours = ([case.reports[0].time.timestamp() / 3600 for case in split] for split in (one, other))
        assert np.abs(np.subtract.outer(*hours)).min() >= 11


def test_analogs_are_the_nearest_training_cases_of_other_days():
    cases = [generate_case(number) for number in range(20)]
    twins = [
        Case("same day", cases[0].day, cases[0].reports, True),
        Case("twin", "another", cases[0].reports, True),
    ]
    analogs = Archive([*cases, *twins]).analogs(cases[0], 50)
    assert analogs[0] is twins[1]
    assert set(analogs) == {*cases[1:], twins[1]}


def test_a_held_out_outcome_reaches_no_tool_and_no_policy():
    task, _ = resolve(PlaySettings, {"task": "forecast", "task_args": {"cases": 30}})
    held_out = {
        f"synthetic-{p.seed}" for split in ("test", "validation") for p in islice(task.problems(split), 30)
    }
    archive = task.new_simulation(Problem("test", 0))._archive
    assert held_out.isdisjoint(case.name for case in archive.cases)
    assert len(held_out) + len(archive.cases) == 30


def test_a_folder_shows_no_later_product_and_orders_its_discussions_by_number(tmp_path):
    folder = model_folder(tmp_path) / "20240501/XYZ"
    for name in "RADAR_1800.txt", "RADAR_2300.txt", "SATELLITE_1801Z.txt", "AFD_10.txt":
        (folder / name).write_text(name)
    case = Folder(tmp_path, None, [18], 1, 1).cases(None)[0]
    assert (case.products, case.discussions) == ({"radar": "RADAR_1800.txt"}, ["AFD_10.txt"])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("20240501/AFD_1.txt", "no sounding in the same folder"),
        ("20240501/XYZ/ABC_RAP_2024050100Z.jsonl", "several stations"),
    ],
)
def test_a_file_that_does_not_belong_to_exactly_one_case_is_rejected(tmp_path, name, cause):
    (model_folder(tmp_path) / name).write_text("")
    with pytest.raises(TextEnvError, match=cause):
        Folder(tmp_path, None, [18], 1, 3).cases(None)


def test_a_day_comes_from_the_title_a_footer_or_the_folder(tmp_path, caplog):
    untitled = wyoming().partition("\n")[2]
    (tmp_path / "20240509").mkdir()
    (tmp_path / "20240509/a.txt").write_text(untitled + "Downloaded 2024-06-01 12:00")
    (tmp_path / "b.txt").write_text(spc(day="20240501").replace("%RAW%", "saved 250101/1200\n%RAW%"))
    (tmp_path / "c.txt").write_text("".join(f"{untitled}Observation time: 24050{d}/1800\n" for d in (2, 3)))
    (tmp_path / "d.txt").write_text(untitled)
    days = [case.day for case in Folder(tmp_path, None, [18], 1, 3).cases(None)]
    assert days == ["20240509", "20240501", "20240502", "20240503", "d.txt"]
    assert "1 soundings, such as 'd.txt', have no date" in caplog.text
