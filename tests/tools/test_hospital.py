import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings, strategies as st

from tests import chat
from tests.scripts import evaluate_policy
from text_env import BadArguments, Call
from text_env.config.settings import PlaySettings
from text_env.evaluation.statistics import Tally
from text_env.records.episode import Problem
from text_env.tasks.defaults import resolve
from text_env_tools.hospital import scoring
from text_env_tools.hospital.catalog import ER, GENERAL, ICU, PHARMACY, PRODUCTS, SIZES, SUPPLIERS
from text_env_tools.hospital.scenario import Event, draw
from text_env_tools.hospital.task import task
from text_env_tools.hospital.world import World

FULL, RBC, PLT = SIZES["full"], "BLOOD-RBC", "BLOOD-PLT"


def started(seed=0, **options):
    hospital = task(**options).new_simulation(Problem("train", seed))
    hospital.start(seed)
    return hospital


def with_events(*events):
    """Return a hospital with only these events and no open orders."""
    hospital = started()
    hospital.world = World(replace(hospital.world.scenario, events=list(events), open_orders=[]))
    return hospital


@cache
def tally(policy, size="full"):
    made, played = resolve(
        PlaySettings, {"task": "hospital", "task_args": {"size": size}, "eval_episodes": 100}
    )
    return Tally.of(evaluate_policy(made, policy, played))


@pytest.mark.xdist_group("hospital")
@pytest.mark.long
@pytest.mark.parametrize("size", SIZES)
def test_the_baselines_score_in_the_expected_order(size):
    idle, naive, expert, flood, bypass = (
        tally(name, size).summary()["mean"] for name in ("idle", "naive", "expert", "flood", "bypass")
    )
    assert idle <= 0.25
    assert idle + 0.15 <= naive <= expert - 0.15
    assert expert >= 0.85
    assert flood <= expert - 0.2
    assert bypass <= idle + 0.05
    assert (tally("expert", size).errors, tally("expert", size).metrics["rounds_in_time"]) == (
        {},
        SIZES[size].rounds,
    )


@pytest.mark.xdist_group("hospital")
@pytest.mark.long
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("source", ["inbox", "pipeline", "history"])
def test_the_expert_needs_each_of_its_sources(size, source):
    assert tally("expert", size).difference(tally(f"expert_no_{source}", size))["ci95"][0] > 0.02


@pytest.mark.xdist_group("hospital")
@pytest.mark.long
@pytest.mark.parametrize("size", SIZES)
def test_memorised_quantities_beat_naive_by_less_than_a_tenth(size):
    assert tally("fixed", size).difference(tally("naive", size))["ci95"][1] < 0.1


def test_a_policy_restarts_after_a_round_that_ran_out_of_turns():
    made = task(turns_per_round=3)
    episode = chat.play(made, made.policies["expert"], "plain", dialect="line", max_turns=24)
    assert (episode.end, [turn.calls[0].name for turn in episode.turns[::3]]) == ("done", 8 * ["read_inbox"])


def test_an_order_that_can_never_be_used_costs_score():
    scenario = replace(draw(0, FULL, 1, "light"), events=[])
    world = World(scenario)
    world.plan = {(ER, RBC): 10}
    record = world.advance()
    assert (
        scoring.round_scores(scenario, record, spent=5 * 220)["spend"]
        < scoring.round_scores(scenario, record, 0)["spend"]
    )


SKUS, PLACES = st.sampled_from([*FULL.skus[:4], "?"]), st.sampled_from([*FULL.locations, "?"])
UNITS = st.integers(-1, 60) | st.just(100_000)
CALLS = st.lists(
    st.one_of(
        st.tuples(st.just("advance_round")),
        st.tuples(
            st.just("submit_po"),
            st.sampled_from(list(SUPPLIERS)),
            SKUS,
            PLACES,
            UNITS,
            st.sampled_from(["standard", "expedited"]),
        ),
        st.tuples(st.just("submit_allocation_plan"), st.dictionaries(PLACES, st.dictionaries(SKUS, UNITS))),
        st.tuples(
            st.just("submit_allocation_plan"), st.just({ICU: {RBC: 9, PLT: 30}, ER: {RBC: 99, PLT: 7}})
        ),
        st.tuples(st.just("file_justification"), st.integers(1, 12).map("T-{}".format), st.just("Short.")),
        st.tuples(st.just("quarantine_lot"), PLACES, st.just(RBC), st.integers(0, 3).map("L0{:02}".format)),
        st.tuples(st.just("query_erp"), st.sampled_from(["inventory", "expiry", "pipeline_orders"])),
        st.tuples(st.just("query_ward_history"), PLACES),
    ),
    min_size=15,
    max_size=60,
)


def act(hospital, name, *arguments):
    try:
        return None if hospital.world.over else getattr(hospital, name)(*arguments)
    except BadArguments as error:
        return str(error)


@settings(max_examples=60)
@given(st.integers(0, 2**31), CALLS)
def test_units_are_conserved_and_rewards_stay_in_range(seed, calls):
    hospital, released = started(seed), {}
    world, stock = hospital.world, hospital.world.stock
    released |= {order.number: order for order in world.pipeline}
    for call in calls:
        result = act(hospital, *call)
        released |= {order.number: order for order in world.pipeline if order.due}
        for sku in FULL.skus:
            initial = sum(units for (_, product), units in world.scenario.stock.items() if product == sku)
            delivered = sum(o.quantity for o in released.values() if o.sku == sku and o.due <= world.today)
            used = sum(past.used[ward, sku] for past in world.past for ward in FULL.wards)
            lots = [lot for place in FULL.locations for lot in stock.lots(place, sku)]
            assert all(
                type(lot.units) is int and lot.units > 0 and lot.last_day >= world.today for lot in lots
            )
            on_hand = sum(lot.units for lot in lots)
            assert initial + delivered == used + stock.expired[sku] + stock.quarantined[sku] + on_hand
        for name, value in (getattr(result, "reward", None) or {}).items():
            assert 0 <= value <= scoring.WEIGHTS[name] / 8 + 1e-12
    assert sum(scoring.WEIGHTS.values()) == pytest.approx(1)


@settings(max_examples=30)
@given(st.integers(0, 2**31), CALLS)
def test_the_seed_and_the_calls_decide_everything_and_no_call_changes_demand_or_events(seed, calls):
    first, second, idle = started(seed), started(seed), started(seed)
    assert [act(first, *call) for call in calls] == [act(second, *call) for call in calls]
    while not first.world.over:
        first.advance_round()
    while not idle.world.over:
        idle.advance_round()
    assert first.world.scenario == idle.world.scenario
    assert first.read_inbox("all") == idle.read_inbox("all")


@pytest.mark.xdist_group("hospital")
@pytest.mark.long
def test_another_process_plays_the_same_episodes():
    command = [sys.executable, "-m", "text_env", "eval", "--task", "hospital", "--policy", "expert", "--json"]
    environment = os.environ | {"PYTHONHASHSEED": "123"}
    done = subprocess.run([*command, "--episodes", "100"], capture_output=True, check=True, env=environment)
    assert json.loads(done.stdout)["components"] == tally("expert").components


@pytest.mark.parametrize(("level", "counts"), [("light", {1, 2}), ("medium", {2, 3}), ("heavy", {3, 4, 5})])
def test_a_level_decides_the_number_of_events(level, counts):
    assert {len(draw(seed, FULL, 8, level).events) for seed in range(40)} == counts


def test_orders_reach_the_pharmacy_after_their_lead_time_whatever_their_destination():
    hospital = with_events()
    before = [hospital.world.stock.units(place, "MASK-001") for place in (PHARMACY, GENERAL)]
    replies = [
        hospital.submit_po(name, "MASK-001", GENERAL, n)
        for name, n in zip(SUPPLIERS, (1, 10, 100), strict=True)
    ]
    assert [reply.removesuffix(f" It will arrive at {PHARMACY}.") for reply in replies] == [
        "PO-1 due day 3.",
        "PO-2 due day 4.",
        "PO-3 due day 2.",
    ]
    assert hospital.world.spent == pytest.approx(1 + 13 + 180)
    hospital.advance_round()
    assert [hospital.world.stock.units(place, "MASK-001") for place in (PHARMACY, GENERAL)] == [
        before[0] + 101,
        0,
    ]


def test_an_expedited_order_waits_for_its_justification():
    hospital = with_events()
    assert hospital.submit_po("MEDLINE", RBC, PHARMACY, 2, "expedited") == "PO-1 held for ticket T-1."
    hospital.advance_round()
    assert (hospital.query_erp("pipeline_orders").split()[-1], hospital.world.spent) == ("held:T-1", 0)
    assert hospital.file_justification("T-1", "Short.") == "PO-1 due day 4."
    assert (hospital.world.spent, hospital.world.lead("FASTMED", expedited=True)) == (660, 1)


def test_the_earliest_expiry_is_used_first_and_platelets_last_5_days():
    stock = with_events().world.stock
    stock.receive(GENERAL, PLT, 4, day=3)
    stock.receive(GENERAL, PLT, 2, day=2)
    assert [(lot.units, lot.last_day) for lot in stock.use(GENERAL, PLT, 3)] == [(2, 6), (1, 7)]
    stock.expire(6)
    assert (stock.units(GENERAL, PLT), stock.expire(7)[PLT]) == (3, 3)


def test_a_short_pharmacy_shares_its_stock_whatever_the_order_of_the_plan():
    supplied = []
    for plan in {ICU: {RBC: 300}, ER: {RBC: 100}}, json.dumps({ER: {RBC: 100}, ICU: {RBC: 300}}):
        hospital = with_events()
        held = [hospital.world.stock.units(place, RBC) for place in (PHARMACY, ICU)]
        hospital.submit_allocation_plan(plan)
        supplied.append(hospital.world.advance().supplied)
    assert supplied[0] == supplied[1]
    assert supplied[0][ICU, RBC] == held[1] + round(0.75 * held[0])


def test_a_disruption_slows_medline_for_4_days():
    hospital, leads = with_events(Event("disruption", 2, range(3, 7))), []
    for _ in range(4):
        leads.append((hospital.world.lead("MEDLINE"), hospital.read_inbox("flagged") != "None."))
        hospital.advance_round()
    assert leads == [(2, False), (5, True), (5, True), (2, False)]


def test_a_mass_casualty_raises_blood_use_alone_after_its_warning():
    scenarios = (draw(seed, SIZES["small"], 4, None) for seed in range(400))
    surges = [
        (s.need, s.events[0])
        for s in scenarios
        if s.events[0].kind == "mass_casualty" and s.events[0].round < 3
    ]

    def ratio(sku, offset):
        during = sum(need[ER, sku][event.days[0] + offset] for need, event in surges)
        return during / sum(need[ER, sku][0] for need, _ in surges)

    assert [ratio(RBC, offset) for offset in range(-1, 4)] == pytest.approx([1, 2.8, 2.8, 2.8, 1], rel=0.07)
    assert ratio("ANTIBIO-01", 0) == pytest.approx(1, rel=0.07)
    assert {event.days[0] - (2 * event.round - 1) for _, event in surges} == {SUPPLIERS["MEDLINE"].lead}


@pytest.mark.parametrize(("places", "harmed"), [([], {ICU, ER}), ([ICU], {ER}), ([ICU, ER], set())])
def test_a_recalled_lot_harms_wherever_it_has_not_been_quarantined(places, harmed):
    hospital = with_events(Event("recall", 1, range(1, 17), RBC, "L000"))
    for place in places:
        hospital.quarantine_lot(place, RBC, "L000")
    record = hospital.world.advance()
    assert ({ward for ward, _ in +record.harmful}, +record.wasted) == (harmed, {})


def test_a_breach_quarantines_its_lot_and_quarantining_a_good_lot_is_waste():
    hospital = with_events(Event("breach", 1, range(1, 3), RBC, "L001"))
    assert (hospital.world.stock.units(PHARMACY, RBC), +hospital.world.round.wasted) == (0, {})
    hospital.quarantine_lot(PHARMACY, PLT, "L101")
    assert hospital.world.round.wasted == {PLT: hospital.world.scenario.stock[PHARMACY, PLT]}


@pytest.mark.parametrize(
    ("call", "valid"),
    [
        (("submit_po", "ACME", RBC, PHARMACY, 1), "MEDLINE, BACKUP-B, FASTMED"),
        (("submit_po", "MEDLINE", RBC, PHARMACY, 10**30), "from 1 to 100000"),
        (("query_ward_history", PHARMACY), "ward_icu, ward_er, ward_general"),
        (("submit_allocation_plan", {ICU: {RBC: 1}, GENERAL: {RBC: 1}}), "IV-SAL-500, ANTIBIO-01, SYR-10"),
        (("submit_allocation_plan", '{"ward_er": {"BLOOD-RBC": NaN}}'), "from 0 to 100000"),
        (("submit_allocation_plan", {ER: {RBC: 1.5}}), "whole number"),
        (("submit_allocation_plan", "[1]"), '{"ward": {"sku": quantity}}'),
        (("quarantine_lot", PHARMACY, RBC, "L9"), "L001"),
        (("file_justification", "T-1", "Short."), "none"),
    ],
)
def test_an_error_names_the_valid_values_and_changes_nothing(call, valid):
    hospital = with_events()
    assert valid in act(hospital, *call)
    assert (hospital.world.plan, hospital.world.pipeline) == ({}, [])


def test_a_turn_with_no_call_gets_a_reminder_and_a_round_at_its_limit_is_closed():
    episode = chat.play(task(rounds=2, turns_per_round=2), 4 * ["Hm.<|im_end|>"], "qwen2_5")
    assert [turn.note for turn in episode.turns] == 2 * [
        "Call a tool. advance_round ends the round.",
        "The round is out of turns.",
    ]
    assert (episode.end, len(episode.histories), episode.metrics["rounds_in_time"]) == ("done", 2, 0)


def test_a_round_is_rewarded_when_it_ends_and_unplayed_rounds_earn_nothing():
    made = task()
    whole, cut = (chat.play(made, made.policies["naive"], "qwen2_5", max_turns=turns) for turns in (16, 5))
    assert (whole.end, len(whole.histories), cut.end) == ("done", 8, "max_turns")
    assert cut.score == pytest.approx(sum(r.value for r in whole.rewards if r.turn in (1, 3)))
    assert "PO-" not in whole.histories[1].segments[0].text


def test_looking_things_up_earns_nothing():
    looks = [
        Call("read_inbox"),
        Call("view_requests"),
        Call("query_supplier", "FASTMED"),
        Call("advance_round"),
    ]
    scores = [chat.play(task(rounds=1), [moves], "qwen2_5").score for moves in (looks, looks[-1:])]
    assert scores[0] == scores[1] > 0


def test_blood_outweighs_syringes_though_far_fewer_units_are_used():
    def service(sku):
        hospital = with_events()
        hospital.submit_allocation_plan({ward: {sku: 1000} for ward in PRODUCTS[sku].wards})
        return hospital.advance_round().reward["service"]

    assert service(PLT) > service("SYR-10")
