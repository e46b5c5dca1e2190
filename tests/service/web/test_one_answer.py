"""The pages, the report, REST and the PLC's registers agree in every stage of a chain's life."""

import re
from datetime import UTC, datetime
from typing import NamedTuple

import pytest
from playwright.sync_api import expect

from tests.support.browser import DESKTOP, visit_route
from tests.support.chain_life import LINK_COUNT, STAGES, WORN_LINK, create_new_rig
from tests.support.local_dashboard import serve_rig

pytestmark = pytest.mark.live


class Expected(NamedTuple):
    label: str
    advice: str  # a regular expression; {link} is the number of the link that breaks
    set_bits: str  # of permit, warning, alarm and fault
    wear_pct: float
    has_forecast: bool
    due_count: int  # of the links to replace now
    verdict: str  # in the register


EXPECTED = {
    "new": Expected("OK", "No action is needed", "permit", 0, False, 0, "good"),
    "unseen": Expected("Fault", "Check the camera.*", "fault", 0, False, 0, "cannot tell"),
    "warning": Expected(
        "Warning", r"Replace the chain by \d+ \w+ 20\d\d", "permit warning", 1.6, True, 0, "plan"
    ),
    "broken joint": Expected(
        "Alarm", "Replace link {link} now", "warning alarm", 1.8, True, 1, "replace"
    ),
    "just repaired": Expected(
        "Alarm over, not acknowledged",
        "Acknowledge the alarms",
        "warning alarm",
        1.5,
        False,
        0,
        "plan",
    ),
    "past its limit": Expected(
        "Alarm", "Replace the chain now", "warning alarm", 2.1, False, LINK_COUNT // 2, "replace"
    ),
}


@pytest.fixture(scope="module")
def station(tmp_path_factory):
    with serve_rig(create_new_rig(), tmp_path_factory.mktemp("life")) as station:
        station.pending_stages = dict(STAGES)
        yield station


@pytest.fixture(scope="module")
def page(browser, station):
    with station.open_page(browser, DESKTOP) as page:
        yield page


def advance_to(station, stage):
    while stage in station.pending_stages:
        station.pending_stages.pop(next(iter(station.pending_stages)))(station)
    station.settle_plans()


def find_metric(page, label):
    return page.locator(".metrics > div").filter(has_text=label).locator("dd")


@pytest.mark.parametrize("stage", STAGES)
def test_pages_report_rest_and_plc_give_one_answer(station, page, stage):
    page.evaluate("location.hash = '#/photo'")  # which polls the least
    advance_to(station, stage)
    expected = EXPECTED[stage]
    service = station.service
    signals = station.read_modbus_signals()
    line = service.get_state()
    advice = line["advice"]
    link = None if stage == "unseen" else station.get_link_number(WORN_LINK)

    assert signals == service.get("plc") == line["signals"]
    bits = [name for name in ("permit", "warning", "alarm", "fault") if signals[name]]
    assert bits == expected.set_bits.split()
    assert line["state_label"] == expected.label
    assert re.fullmatch(expected.advice.format(link=link), advice["text"])
    wear_pct = signals["held_bp"] / 100
    assert wear_pct == pytest.approx(expected.wear_pct, abs=0.12)
    assert (line["elongation_pct"] is None) == (stage == "unseen")

    forecast = service.get("forecast")
    days_left = 0 if stage == "past its limit" else -1
    assert (forecast["expected"] is not None) == expected.has_forecast
    if expected.has_forecast:
        left = datetime.fromisoformat(forecast["expected"]) - datetime.now(UTC)
        days_left = pytest.approx(left.total_seconds() / 86_400, abs=0.51)
    assert signals["days_left"] == days_left

    sheet = service.get("work-sheet")
    due = [item["link"] for item in service.get("replacements")["items"] if item["when"] == "now"]
    states = [item["state"] for item in service.get("links")["items"]]
    assert len(due) == expected.due_count
    assert [number for number, state in enumerate(states) if state == "alarm"] == due
    assert bool(sheet["whole_chain"]) == (advice["action"] == "replace_chain")
    assert [piece["worst_link"] for piece in sheet["pieces"]] == due * (not sheet["whole_chain"])
    (chain,) = service.get(f"{service.url}/api/v1/chains")["items"]
    assert chain["verdict"] == expected.verdict
    assert chain["wear_pct"] == pytest.approx(sheet["elongation_pct"], abs=0.001)
    assert chain["wear_pct"] == pytest.approx(wear_pct, abs=0.006)
    if stage == "warning":
        assert advice["due"] == chain["earliest"] == forecast["earliest"][:10]

    time_left = "\N{EN DASH}" if signals["days_left"] < 0 else f"{signals['days_left']} day"
    for route in "", "lines/rig", "lines/rig/report":
        visit_route([page], route)
        main = page.get_by_role("main")
        expect(main.locator(".title .badge").first).to_have_text(re.compile(f"{expected.label}$"))
        expect(main.locator(".advice, .metrics").first).to_contain_text(advice["text"])
        expect(find_metric(page, "Chain wear")).to_contain_text(f"{wear_pct:.2f} %")
        expect(find_metric(page, "Time left")).to_have_text(re.compile(f"^{time_left}"))
        if route == "lines/rig":
            expect(page.locator(".chain-map button")).to_have_count(LINK_COUNT)
            expect(page.locator(".chain-map button:has(.alarm) small")).to_have_text(
                list(map(str, due))
            )
        if stage == "just repaired":  # what is over must not read as a present fact
            expect(page.locator("body")).not_to_contain_text(re.compile("joint at|has grown"))
    expect(page.get_by_role("heading", name="Links to replace")).to_be_visible()
    due_cells = page.get_by_role("row").filter(has_text="Now").locator("td:first-child")
    expect(due_cells).to_have_text(list(map(str, due)))
    banners = page.locator("#banners a")
    expect(banners).to_contain_text([advice["text"]] * (not signals["permit"]))
    expect(banners).to_have_count(int(not signals["permit"]))
    if stage == "just repaired":
        visit_route([page], "lines/rig/work")
        names = f"links {(link - 1) % LINK_COUNT} to {(link + 1) % LINK_COUNT}"
        expect(page.get_by_text(re.compile(f"✓ Confirmed.*: {names} measure"))).to_be_visible()
        visit_route([page], "lines/rig/alarms")
        text = f"No longer so: the joint at the former link {link} "
        expect(page.get_by_role("cell", name=text)).to_be_visible()
