"""No change of settings, and no way back from one, leaves a node out of reach."""

import shutil
import zlib

import pytest

from edge.contracts.errors import PolarpulseError
from edge.contracts.settings import read_settings
from edge.updates import link_fallback, probation
from edge.updates.configuration import Configuration, ConfigurationChange
from edge.updates.install import apply_update
from edge.updates.ledger_file import COPIES
from edge.updates.link_fallback import LINK_TIMEOUT_S, LinkTimer, OverTheAir, link_reached
from edge.updates.probation import read_update_status
from edge.updates.settings_supervisor import SettingsSupervisor
from edge.updates.version_store import read_ledger
from tests.edge.updates.harness import configure

LONGER = {"intervals.length_s": "300"}


def links(*ports, more=""):
    tables = (f'{{to = "mqtt://127.0.0.1:{port}"{more}}}' for port in ports)
    return {"links": f"[{', '.join(tables)}]"}


def ports(node):
    return [link.broker.port for link in read_settings(node).links]


def connect(node, at=0, to=None):
    settings = read_settings(node)
    link_reached(node, settings.links_for(to)[at], settings.name_in(node))


def moved_to(node, *to, **more):
    configure(node, links(*to) | more)
    connect(node)


def prove(node):
    process = SettingsSupervisor(node, lambda *_: None)
    process.load()
    process.poll(probation.PROBATION_S)
    return read_update_status(node, "configuration").state == "proven"


def try_in_vain(node, seconds=LINK_TIMEOUT_S, to=None):
    """As an `edge link` that has just started, with no `edge run`."""
    settings = read_settings(node)
    return LinkTimer(node).count(settings.name_in(node), settings.links_for(to), seconds)


def over_the_air(node, values, to=None, **change):
    return apply_update(
        node, "configuration", ConfigurationChange(values=values, **change).pack(), OverTheAir(to)
    )


def roll_back(node):
    return apply_update(node, "rollback", b"configuration", OverTheAir())


def fail(node):
    process = SettingsSupervisor(node, lambda *_: None)
    process.load()
    assert process.failed(PolarpulseError("no ADC"))
    return process


@pytest.mark.parametrize("change", [lambda node: configure(node, links(1)), roll_back])
def test_a_broker_that_worked_once_must_answer_again(node, change):
    moved_to(node, 1)
    assert prove(node)
    moved_to(node, 2)
    assert prove(node)
    assert change(node).standing.awaits_link
    assert (ports(node), prove(node)) == ([1], False)
    assert try_in_vain(node)
    connect(node)
    assert (ports(node), prove(node), try_in_vain(node)) == ([2], True, False)


def test_a_link_that_is_kept_may_be_the_dead_one(node):
    moved_to(node, 1)
    assert not configure(node, links(1, 2)).standing.awaits_link
    connect(node, 1)
    assert configure(node, links(1)).standing.awaits_link
    assert try_in_vain(node)
    assert ports(node) == [1, 2]


def test_the_node_tries_both_brokers_until_either_answers(node):
    moved_to(node, 1)
    configure(node, links(2) | LONGER)
    new = Configuration.of(node)
    for port in (1, 2, 1, 2):
        assert not try_in_vain(node, LINK_TIMEOUT_S - 100)
        assert try_in_vain(node, 100)
        assert ports(node) == [port]
    connect(node)
    assert (try_in_vain(node), Configuration.of(node)) == (False, new)


def test_the_way_back_outlasts_any_number_of_changes(node):
    moved_to(node, 1)
    assert prove(node)
    moved_to(node, 2)
    configure(node, links(3))
    assert try_in_vain(node)
    for values in (links(4), LONGER, links(1), {"name": "other"}, links(5)):
        assert configure(node, values).standing.awaits_link
    assert try_in_vain(node)
    assert (ports(node), read_settings(node).name) == ([2], None)


def test_a_link_that_takes_no_updates_ends_no_wait(node):
    moved_to(node, 1)
    configure(node, {"links": '[{to="mqtt://127.0.0.1:1", updates_mb_per_day=0}, {to="mqtt://127.0.0.1:2"}]'})
    connect(node)
    assert try_in_vain(node)
    assert read_settings(node).links[0].updates_mb_per_day == 5


@pytest.mark.parametrize(
    "values",
    [
        {"links": None},
        {"links": '[{to = "iridium:///dev/ttyUSB0"}]'},
        links(1, more=", updates_mb_per_day = 0"),
        {"links": '[{to = "mqtt://127.0.0.1:1", updates_mb_per_day = 0}, {to = "mqtt://127.0.0.1:1"}]'},
        {"name": None},
    ],
)
def test_the_last_way_in_is_closed_only_by_force_and_never_through_itself(node, values):
    node = node.rename(node.with_name("no name"))
    moved_to(node, 1, name="north")
    before = Configuration.of(node)
    for change in (lambda: configure(node, values), lambda: over_the_air(node, values, force=True)):
        with pytest.raises(PolarpulseError, match="nothing could undo it"):
            change()
    assert Configuration.of(node) == before
    configure(node, values, force=True)
    configure(node, LONGER)
    assert read_settings(node).intervals.length_s == 300


@pytest.mark.parametrize("earlier", [{}, links(1, more=", updates_mb_per_day = 0")])
def test_a_rollback_keeps_the_only_link(node, earlier):
    configure(node, earlier)
    moved_to(node, 1)
    with pytest.raises(PolarpulseError, match="nothing could undo it"):
        roll_back(node)
    configure(node, earlier or {"links": None}, force=True)
    moved_to(node, 1, name="north", **LONGER)
    before = read_settings(node)
    assert "keeps its name and links" in roll_back(node).warnings[0]
    after = read_settings(node)
    assert (after.name, after.links, after.intervals.length_s) == ("north", before.links, 60)


@pytest.mark.parametrize("had_a_link", [False, True])
def test_settings_that_fail_leave_their_working_link_behind(node, had_a_link):
    if had_a_link:
        moved_to(node, 1)
        assert prove(node)
    moved_to(node, 2, name="north", **LONGER)
    process = fail(node)
    settings = process.load()
    assert (ports(node), settings.name, settings.intervals.length_s) == ([2], "north", 60)
    assert not process.failed(PolarpulseError("no ADC"))
    assert (ports(node), read_settings(node).intervals.length_s) == ([2], 300)
    assert (fail(node).load().intervals.length_s, ports(node)) == (60, [2])


def test_settings_that_fail_take_a_link_that_never_connected_with_them(node):
    moved_to(node, 1)
    for port in (2, 3):
        configure(node, links(port))
    fail(node)
    assert (ports(node), read_ledger(node).awaits_link) == ([1], False)


def test_mending_the_instrument_file_keeps_a_link_that_was_added_by_hand(node):
    configure(node, LONGER)
    with (node / "node.toml").open("a") as settings:
        settings.write('[[links]]\nto = "mqtt://127.0.0.1:1"\n')
    connect(node)
    (node / "instrument.toml").write_text("[")
    assert SettingsSupervisor(node, lambda *_: None).load().intervals.length_s == 300
    assert ports(node) == [1]


def test_a_new_name_must_connect_by_a_link_that_node_toml_does_not_hold(node):
    to = "mqtt://127.0.0.1:1"
    connect(node, to=to)
    assert not over_the_air(node, LONGER, to).standing.awaits_link
    with pytest.raises(PolarpulseError, match="nothing could undo it"):
        over_the_air(node, links(1, more=", updates_mb_per_day = 0"), to)
    assert over_the_air(node, {"name": "other"}, to).standing.awaits_link
    assert try_in_vain(node, to=to)
    connect(node, to=to)
    assert (read_settings(node).name, read_ledger(node).awaits_link) == (None, False)


@pytest.mark.parametrize("obstacle", ["edit", "damage"])
def test_the_wait_ends_if_the_links_are_edited_or_the_fallback_is_lost(node, obstacle):
    moved_to(node, 1)
    configure(node, links(2))
    name, tried = node.name, read_settings(node).links
    if obstacle == "edit":
        (node / "node.toml").write_text('[[links]]\nto = "mqtt://127.0.0.1:3"\n')
    else:
        shutil.rmtree(node / "updates" / "configurations" / read_ledger(node).fallback.id)
    before = Configuration.of(node)
    assert not LinkTimer(node).count(name, tried, LINK_TIMEOUT_S)
    assert (Configuration.of(node), read_ledger(node).awaits_link) == (before, False)


def test_a_running_link_counts_only_the_time_for_which_it_is_awaited(node, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(link_fallback, "monotonic", lambda: now[0])
    moved_to(node, 1)
    wait, outcomes = LinkTimer(node), []
    for values in (LONGER, links(2), LONGER):
        configure(node, values)
        now[0] += 0.6 * LINK_TIMEOUT_S
        outcomes.append(wait.count(node.name, read_settings(node).links))
    assert outcomes == [False, False, True]


def test_a_ledger_of_the_first_layout_goes_on_waiting(node):
    moved_to(node, 1)
    configure(node, links(2))
    text = read_ledger(node).model_dump_json(exclude={"layout", "fallback", "link_waited_s"}).encode()
    for name in COPIES:
        (node / "updates" / name).write_bytes(b"%08x" % zlib.crc32(text) + text)
    assert try_in_vain(node)
    assert ports(node) == [1]
