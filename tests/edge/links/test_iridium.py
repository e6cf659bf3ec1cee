import json
import shutil
import threading

import pytest
from pydantic import ValidationError

from edge.contracts.errors import PolarpulseError
from edge.contracts.links import IridiumSettings
from edge.contracts.satellite import IntervalKey, SbdAlert, SbdHeartbeat, SbdMetadataPart, SbdReport
from edge.links.iridium import link as iridium
from edge.links.iridium import modem as iridium_modem
from edge.links.iridium.sbd import unpack
from edge.links.iridium.state import DAY_S, ClockReading
from edge.links.serial_port import LineError, open_port
from edge.records.schema import create_database
from hw_sim.testing import Modem
from tests.support.scheduled import (
    BEGAN,
    CYCLE_S,
    IridiumBuoy,
    add_alert,
    add_cycles,
    context_of,
    editing,
    one_cycle,
)
from tests.support.simulated_water import run_node, water
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return one_cycle(tmp_path_factory.mktemp("template"))


@pytest.fixture
def node(template, tmp_path):
    return shutil.copytree(template, tmp_path / "node")


@pytest.fixture
def modem(monkeypatch):
    monkeypatch.setattr(iridium_modem, "COMMAND_S", 120)
    with Modem() as modem:
        yield modem


def of_kind(kind, payloads):
    return [message for _, message in map(unpack, payloads) if isinstance(message, kind)]


def kinds(payloads):
    return [type(unpack(payload)[1]) for payload in payloads]


def assert_each_interval_once(payloads, runs):
    spans = [(one.first, one.last, one.intervals) for one in of_kind(SbdReport, dict.fromkeys(payloads))]
    keys = [IntervalKey(run, number) for run in range(1, runs + 1) for number in range(3)]
    covered = [keys[keys.index(first) : keys.index(last) + 1] for first, last, _ in spans]
    assert [key for each in covered for key in each] == keys
    assert [*map(len, covered)] == [count for *_, count in spans]


def test_alerts_go_first_and_nothing_goes_twice(node, modem):
    add_alert(node, "total above 10 per s", True)
    buoy = IridiumBuoy(node, modem)
    sent = buoy.send()
    assert kinds(sent) == [SbdAlert, SbdMetadataPart, SbdReport]
    assert of_kind(SbdAlert, sent)[0].message == "total above 10 per s: alert raised"
    size = len(sent[0])
    assert " ".join(modem.commands[:8]) == f"AT AT&K0 AT&D0 AT+CSQ AT+CGMR AT+SBDWB={size} AT+SBDIX AT+SBDD0"
    buoy.restart()
    buoy.wait(3600)
    assert buoy.send() == []
    # An empty look into the mailbox costs a credit, and setting the clock from the network sets it wrong.
    assert modem.commands.count("AT+SBDIX") == 3
    assert not any("MSSTM" in command for command in modem.commands)


def test_old_firmware_begins_no_session_until_it_has_the_network_time(node, modem):
    modem.firmware, modem.has_network_time = "TA12003", False
    buoy = IridiumBuoy(node, modem)
    assert (buoy.send(), "AT+SBDIX" in modem.commands) == ([], False)
    modem.has_network_time = True
    buoy.wait(3600)
    assert SbdReport in kinds(buoy.send())


def test_a_summary_goes_for_each_hour_of_a_schedule(node, modem):
    buoy = IridiumBuoy(node, modem, running=True)
    for _ in range(8):
        buoy.send()
        buoy.wait(CYCLE_S)
        add_cycles(node, 1)
    buoy.send()
    spans = [(one.first.run, one.last.run) for one in of_kind(SbdReport, modem.delivered)]
    assert spans == [(1, 1), (2, 2), (3, 4), (5, 6), (7, 8)]
    buoy.wait(4000)
    buoy.send()
    assert_each_interval_once(modem.delivered, 9)


def test_an_open_interval_waits_while_the_node_runs_but_not_after_a_kill(node, modem):
    with editing(node) as database:
        database.execute("UPDATE intervals SET closed = 0 WHERE number = 2")
    buoy = IridiumBuoy(node, modem, running=True)
    assert of_kind(SbdReport, buoy.send())[0].last == (1, 1)
    buoy.running = False
    buoy.restart()
    buoy.wait(4000)
    (last,) = of_kind(SbdReport, buoy.send())
    assert (last.first, last.closed) == ((1, 2), False)


@pytest.mark.parametrize(
    ("change", "every_s", "summaries"),
    [
        ("UPDATE runs SET folder_stamp = 'a copy' WHERE id = 2", 1800, 2),
        ("UPDATE intervals SET closed = 0 WHERE id = 3", 1800, 2),
        ("UPDATE runs SET boot_id = id", 900, 2),
        ("UPDATE runs SET boot_id = id", 1800, 1),
    ],
)
def test_a_summary_ends_where_the_node_may_have_been_restored(node, modem, change, every_s, summaries):
    add_cycles(node, 1)
    with editing(node) as database:
        database.execute(change)
    with (node / "node.toml").open("a") as settings:
        settings.write(f"\n[schedule]\nsample_s = 3\nevery_s = {every_s}")
    buoy = IridiumBuoy(node, modem)
    for _ in range(2):
        buoy.send()
        buoy.wait(4000)
    assert len(of_kind(SbdReport, modem.delivered)) == summaries
    assert_each_interval_once(modem.delivered, 2)


def test_a_change_of_model_ends_a_summary_and_brings_a_legend(node, modem):
    shutil.rmtree(node / "models")
    shutil.rmtree(node / "updates", ignore_errors=True)
    run_node(node, [water(1).samples])
    with editing(node) as database:
        database.execute("UPDATE anchors SET utc_ns = ? WHERE run = 2", (int(BEGAN.timestamp() + 9) * 10**9,))
    buoy = IridiumBuoy(node, modem)
    buoy.send()
    buoy.wait(4000)
    buoy.send()
    assert kinds(modem.delivered) == [SbdMetadataPart, SbdReport] * 2
    assert [one.class_count for one in of_kind(SbdReport, modem.delivered)] == [8, 0]


@pytest.mark.parametrize(
    ("failure", "message", "charged", "least_s"),
    [
        ("no-signal", "no signal", False, 15),
        ("corrupt", "arrived damaged", False, 15),
        ("no-service", "no network service", False, 15),
        ("busy", "busy", False, 15),
        ("wait", "three minutes", False, 180),
        ("locked", "locked", False, 3600),
        (12, "too many segments", False, 3600),
        (14, "wrong size", False, 3600),
        ("gateway-timeout", "did not answer", True, 15),
        ("link-dropped", "dropped", True, 15),
        ("lost-ack", "dropped", True, 15),
        (3, "status 3", True, 15),
        (5, "status 5", True, 15),
    ],
)
def test_a_failure_is_named_waited_out_and_loses_nothing(node, modem, failure, message, charged, least_s):
    modem.failures.append(failure)
    buoy = IridiumBuoy(node, modem)
    assert len(buoy.send()) == (failure == "lost-ack")
    assert message in buoy.sender.result()["problem"]
    assert bool(buoy.sender.result()["bytes_today"]) == charged
    buoy.restart()
    buoy.wait(least_s - 1)
    assert buoy.send() == []
    buoy.wait(6)
    buoy.send()
    assert kinds(dict.fromkeys(modem.delivered)) == [SbdMetadataPart, SbdReport]


def test_statuses_to_2_are_success_and_neither_a_wrap_nor_mail_disturbs(node, modem):
    modem.failures += [1, 2]
    modem.sequence = 65_535
    modem.mailbox += [b"reboot", b"x" * 270]
    buoy = IridiumBuoy(node, modem)
    sent = buoy.send()
    assert (kinds(sent), modem.sequence) == ([SbdMetadataPart, SbdReport], 1)
    assert buoy.sender.result()["bytes_today"] == sum(map(len, sent)) + 276


def test_a_modem_that_restarts_in_a_session_is_paid_for_and_set_up_again(node, modem, monkeypatch):
    modem.failures.append("brownout")
    buoy = IridiumBuoy(node, modem)
    with monkeypatch.context() as patch:
        patch.setattr(iridium_modem, "SESSION_S", 0.05)
        buoy.send()
    assert "did not answer AT+SBDIX" in buoy.sender.result()["problem"]
    (first,) = wait_for(lambda: modem.delivered)
    buoy.restart()
    assert buoy.sender.result()["bytes_today"] == len(first)
    buoy.wait(20)
    assert buoy.send()[0] == first


def test_an_absent_silent_or_taken_port_is_ridden_out(node, modem, monkeypatch):
    buoy = IridiumBuoy(node, modem)

    def problem():
        buoy.wait(1800)
        assert buoy.send() == []
        return buoy.sender.result()["problem"]

    with open_port(str(modem.port), 19_200):
        assert "no other program" in problem()
    modem.powered = False
    with monkeypatch.context() as patch:
        patch.setattr(iridium_modem, "COMMAND_S", 0.05)
        assert "did not answer AT;" in problem()
    modem.unplug()
    assert "No such file" in problem()
    modem.powered = True
    modem.plug_in()
    buoy.wait(1800)
    assert kinds(buoy.send()) == [SbdMetadataPart, SbdReport]


def test_a_modem_unplugged_in_use_or_given_too_much_is_a_line_error(modem):
    def send(payload, before=lambda: None):
        with open_port(str(modem.port), 19_200) as line:
            before()
            driver = iridium_modem.SbdModem(line, threading.Event())
            driver.load(payload)
            return driver.transmit()

    # Every byte that could be taken for a command's end, an answer or flow control, and a sum past 16 bits.
    awkward = b"\r\nOK\r\n\x11\x13\0" + b"\xff" * 331
    assert send(awkward).delivered
    assert modem.delivered == [awkward]
    with pytest.raises(LineError, match="a size that it does not take"):
        send(awkward + b"!")
    with pytest.raises(LineError, match="check the cable"):
        send(b"x", modem.unplug)


def test_waits_double_up_to_half_an_hour_whatever_the_calendar_does(node, modem):
    modem.sees_sky = False
    buoy = IridiumBuoy(node, modem)
    for attempt, most_s in enumerate([20, 40, 80, 160, 320, 640, 1280, 1800, 1800], start=1):
        buoy.send()
        buoy.restart()
        buoy.now = buoy.now._replace(utc_s=buoy.now.utc_s + (-1) ** attempt * 400 * DAY_S)
        buoy.wait(0.74 * most_s)
        buoy.send()
        assert modem.commands.count("AT+CSQ") == attempt
        buoy.wait(0.27 * most_s)


def test_the_cap_survives_restarts_reboots_and_clock_jumps_and_keeps_room_for_alerts(node, modem):
    modem.failures += ["lost-ack"] * 3
    buoy = IridiumBuoy(node, modem, bytes_per_day=500)
    for jump_days in (0, 2, -900, 5000):
        buoy.now = ClockReading(f"boot {jump_days}", 100, buoy.now.utc_s + jump_days * DAY_S)
        buoy.restart()
        buoy.send()
    assert kinds(modem.delivered) == [SbdMetadataPart]
    assert "today's bytes are spent" in buoy.sender.result()["problem"]
    modem.failures.clear()
    for number in range(12):
        add_alert(node, f"class {number} above 1 per mL", True)
    assert set(kinds(buoy.send())) == {SbdAlert}
    assert 440 < sum(map(len, modem.delivered)) <= 500
    for _ in range(3):
        buoy.wait(DAY_S)
        assert sum(map(len, buoy.send())) <= 500
    assert (len(of_kind(SbdAlert, modem.delivered)), len(of_kind(SbdReport, modem.delivered))) == (12, 1)


def test_a_node_that_powers_off_between_cycles_gets_its_bytes_back(node, modem):
    buoy = IridiumBuoy(node, modem)
    buoy.send()
    for cycle in range(1, 49):
        assert buoy.sender.result()["bytes_today"] >= 100
        buoy.now = ClockReading(f"boot {cycle}", 200, buoy.now.utc_s + CYCLE_S)
        buoy.restart()
        buoy.send()
    assert buoy.sender.result()["bytes_today"] == sum(map(len, modem.delivered[2:]))


@pytest.mark.slow
def test_a_long_outage_is_caught_up_within_one_days_cap(node, modem):
    buoy = IridiumBuoy(node, modem)
    buoy.send()
    add_cycles(node, 14 * 48)
    for raised in (True, False) * 20:
        add_alert(node, "flapping", raised)
    buoy.wait(14 * DAY_S)
    sent = buoy.send()
    assert kinds(sent)[:4] == [SbdAlert, SbdAlert, SbdMetadataPart, SbdReport]
    assert sum(map(len, sent)) <= 3200
    buoy.wait(DAY_S)
    assert len(buoy.send()) <= 1
    assert_each_interval_once(modem.delivered, 1 + 14 * 48)


def test_a_tight_cap_lengthens_summaries_instead_of_dropping_them(node, modem):
    buoy = IridiumBuoy(node, modem, bytes_per_day=1000)
    for _ in range(24):
        buoy.send()
        buoy.wait(2 * CYCLE_S)
        add_cycles(node, 2)
    assert [one.intervals for one in of_kind(SbdReport, modem.delivered)] == [3, 21, 24, 24, 24]


def test_a_damaged_state_file_does_not_refill_the_cap(node, modem):
    buoy = IridiumBuoy(node, modem)
    context_of(node).state_file(buoy.settings.to).parent.mkdir(exist_ok=True)
    context_of(node).state_file(buoy.settings.to).write_bytes(b"\0" * 50)
    add_alert(node, "bloom", True)
    buoy.restart()
    assert kinds(buoy.send()) == [SbdAlert]
    buoy.wait(DAY_S)
    assert kinds(buoy.send()) == [SbdMetadataPart, SbdReport]


def test_nothing_is_sent_whose_cost_cannot_be_recorded(node, modem):
    buoy = IridiumBuoy(node, modem)
    shutil.rmtree(node / "links", ignore_errors=True)
    (node / "links").write_text("in the way")
    with pytest.raises(PolarpulseError, match="cannot be recorded"):
        buoy.send()
    assert modem.delivered == []


def test_a_damaged_interval_is_passed_over(node, modem):
    with editing(node) as database:
        database.execute("UPDATE intervals SET statistics = x'00' WHERE number = 1")
    buoy = IridiumBuoy(node, modem)
    for _ in range(3):
        buoy.send()
        buoy.wait(4000)
    assert [(one.first, one.last) for one in of_kind(SbdReport, modem.delivered)] == [
        ((1, 0), (1, 0)),
        ((1, 2), (1, 2)),
    ]


def test_without_a_database_heartbeats_go_and_a_new_one_is_read_from_its_start(node, modem):
    buoy = IridiumBuoy(node, modem)
    (old,) = of_kind(SbdReport, buoy.send())
    for path in node.glob("records.sqlite*"):
        path.unlink()
    buoy.wait(6 * 3600)
    (beat,) = buoy.send()
    assert unpack(beat)[1] == SbdHeartbeat(buoy.now.utc_s, running=False, has_problem=True, storage_days=None)
    create_database(node / "records.sqlite")
    run_node(node, [water(1).samples])
    (new,) = of_kind(SbdReport, buoy.send())
    assert new.first == old.first


def test_once_sends_what_waits_or_says_why_not(node, modem):
    context, settings = context_of(node, once=True), IridiumSettings(to=f"iridium://{modem.port}")
    result = iridium.run_link(context, settings)
    assert json.loads(json.dumps(result))["sent"] == 2
    add_alert(node, "bloom", True)
    modem.failures.append("locked")
    with pytest.raises(PolarpulseError, match=r"is locked.*next try is allowed in"):
        iridium.run_link(context, settings)


def test_a_stop_ends_the_link_in_mid_session(node, modem):
    modem.failures.append("brownout")
    context, settings = context_of(node), IridiumSettings(to=f"iridium://{modem.port}")
    (link := threading.Thread(target=iridium.run_link, args=(context, settings))).start()
    wait_for(lambda: modem.delivered)
    context.stop.set()
    link.join(120)
    assert not link.is_alive()


def test_an_address_needs_a_whole_path():
    with pytest.raises(ValidationError, match="whole path"):
        IridiumSettings(to="iridium://ttyUSB0")
