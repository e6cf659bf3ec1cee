import os
import re
import select
import shutil
import threading
import tty
from contextlib import contextmanager
from dataclasses import replace

import pynmea2
import pytest

from edge.contracts.errors import PolarpulseError
from edge.contracts.intervals import WARNINGS, Abundance, Estimate, QcFlag
from edge.contracts.links import NmeaSettings
from edge.links import nmea
from edge.links.nmea import interval_sentences, is_poll
from tests.support.scheduled import add_alert, add_cycles, context_of, editing, one_cycle
from tests.support.simulated_water import intervals_of
from tests.support.waiting import wait_for

REPORT = "I" + "C" * 10 + "HS"


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return one_cycle(tmp_path_factory.mktemp("template"))


@pytest.fixture
def node(template, tmp_path):
    return shutil.copytree(template, tmp_path / "node")


def parsed(line):
    """The sentence's type and fields, as an independent parser reads them."""
    assert len(line) <= 82
    assert re.fullmatch(rb"\$PPLS[ -#%-)+-\[\]-}]*\*[0-9A-F]{2}\r\n", line)
    assert b"!" not in line
    sentence = pynmea2.parse(line.decode(), check=True)
    assert isinstance(sentence, pynmea2.ProprietarySentence)
    assert sentence.manufacturer == "PLS"
    return sentence.data


def types(sentences):
    return "".join(fields[0] for fields in sentences)


class Logger:
    def __init__(self, port):
        self.port, self._heard = port, b""
        self.plug_in()

    def plug_in(self):
        self._master, self._slave = os.openpty()
        tty.setraw(self._slave)
        self.port.symlink_to(os.ttyname(self._slave))

    def unplug(self):
        self.port.unlink()
        os.close(self._master)
        os.close(self._slave)

    def say(self, text):
        os.write(self._master, text)

    def report(self, asking=b""):
        """Up to the next status. A poll is repeated, as one sent before the port is open is lost."""

        def ended():
            if select.select([self._master], [], [], 0.05)[0]:
                self._heard += os.read(self._master, 4096)
            elif not self._heard:
                self.say(asking)
            return re.search(rb"\$PPLSS.*\r\n", self._heard)

        end = wait_for(ended).end()
        lines, self._heard = self._heard[:end], self._heard[end:]
        return [parsed(line) for line in lines.splitlines(keepends=True)]


@pytest.fixture
def logger(tmp_path, monkeypatch):
    monkeypatch.setattr(nmea, "POLL_S", 0.05)
    monkeypatch.setattr(nmea, "REOPEN_AFTER_S", 0.05)
    yield (logger := Logger(tmp_path / "tty"))
    logger.unplug()


@contextmanager
def linked(node, logger, **settings):
    context, link = context_of(node), NmeaSettings(to=f"nmea://{logger.port}", **settings)
    (thread := threading.Thread(target=nmea.run_link, args=(context, link))).start()
    try:
        yield
    finally:
        context.stop.set()
        thread.join()


def once(node, logger):
    return nmea.run_link(context_of(node, once=True), NmeaSettings(to=f"nmea://{logger.port}"))


def test_a_sentence_for_each_class_gives_the_nodes_figures(template):
    interval = intervals_of(template)[1]
    heading, *classes, health = map(parsed, interval_sentences(7, interval))
    assert heading == ["I", "7", "20260601", "000001", "1", "SY", "S", interval.model_id, "S", "8"]
    expected = interval.classes | {"unknown": interval.unknown, "total": interval.total}
    assert [fields[2] for fields in classes] == [*"12345678UT"]
    for (*_, count, value, low, high, unit, name), (called, one) in zip(
        classes, expected.items(), strict=True
    ):
        exact = one.concentration_per_ml
        assert (name, int(count), unit) == (called, one.count, "ML")
        found = [float(each) for each in (value, low, high)]
        assert found == pytest.approx([exact.value, exact.low, exact.high], rel=5e-4, abs=1e-6)
    assert health[2:4] == [str(int(interval.flags["aggregate"])), "0000"]


def test_no_name_or_figure_breaks_a_line_and_what_is_not_known_is_empty(template):
    huge, tiny = (Abundance(10**9, rate_per_s=Estimate(each, each, each)) for each in (1e30, 0.0001234))
    classes = {"a,b*$!\\^~\r\n": Abundance(0), "藻" * 100: huge, "x" * 100: tiny}
    total = Abundance(3, rate_per_s=Estimate(20.0, 10.0, None))
    interval = replace(
        intervals_of(template)[0], classes=classes, total=total, model_id=None, model_origin=None
    )
    heading, first, second, third, _, whole, _ = map(parsed, interval_sentences(10**9 - 1, interval))
    assert heading[7:9] == ["", ""]
    assert first[3:] == ["0", "", "", "", "S", "a^2Cb^2A^24^21^5C^5E^7E^0D^0A"]
    assert set(second[-1].split("^E8^97^BB")) == {""}
    assert third[4] == "0.000123"
    assert whole[3:7] == ["3", "20", "10", ""]


def test_a_poll_may_lack_its_checksum_but_not_have_a_wrong_one():
    good = str(pynmea2.ProprietarySentence("PLS", ["Q"])).encode()
    assert good == b"$PPLSQ*4E"
    assert all(map(is_poll, [good, good.lower().replace(b"pplsq", b"PPLSQ"), b"$PPLSQ", b"\xff\0" + good]))
    assert not any(map(is_poll, [b"$PPLSQ*4F", b"$GPGGA,1*00", b"$PPLSQQ", b""]))


def test_intervals_and_alerts_go_as_they_come_and_through_a_pulled_cable(node, logger):
    with linked(node, logger):
        assert types(first := logger.report()) == REPORT
        assert first[0][1] == "3"
        add_alert(node, "total above 1,000 per s", True)
        wait_for(lambda: '"last_alert":1' in next(node.glob("links/nmea*")).read_text())
        add_cycles(node, 1)
        alert, *rest = logger.report()
        assert (alert, types(rest)) == (["A", "20260601", "000000", "1", "total above 1^2C000 per s"], REPORT)
        assert [rest[0][1], logger.report()[0][1], logger.report()[0][1]] == ["4", "5", "6"]
        wait_for(lambda: '"last_interval":6' in next(node.glob("links/nmea*")).read_text())
        logger.unplug()
        add_cycles(node, 1)
        logger.plug_in()
        assert [logger.report()[0][1] for _ in range(3)] == ["7", "8", "9"]


def test_a_restart_resumes_but_skips_a_long_past_and_a_damaged_interval(node, logger, monkeypatch):
    monkeypatch.setattr(nmea, "MAX_BACKLOG", 2)
    assert once(node, logger)["sent"] == len(logger.report())
    assert once(node, logger)["sent"] == 0
    add_cycles(node, 5)
    with editing(node) as database:
        database.execute("UPDATE intervals SET statistics = x'00' WHERE id = 17")
    assert "is damaged" in once(node, logger)["problem"]
    assert (types(logger.report()), logger.report()[0][1]) == ("S", "18")


def test_a_restored_database_that_is_as_long_again_is_still_news(node, logger):
    add_cycles(node, 1)
    assert once(node, logger)["sent"] == len(logger.report())
    with editing(node) as database:
        database.execute("UPDATE runs SET token = 'another' WHERE id = 2")
    assert once(node, logger)["sent"] == len(REPORT)


def test_each_figure_and_limit_is_blank_on_its_own_and_every_warning_fits(node):
    estimates = {"a": None, "b": Estimate(7.0, 0.0, 9.0), "c": Estimate(7.0, 3.0, None)}
    classes = {name: Abundance(1, concentration_per_ml=each) for name, each in estimates.items()}
    interval = replace(intervals_of(node)[0], classes=classes, warnings=tuple(WARNINGS))
    _, *figures, _, _, health = map(parsed, interval_sentences(1, interval))
    assert [each[4:7] for each in figures] == [["", "", ""], ["7", "0", "9"], ["7", "3", ""]]
    assert int(health[3], 16) == sum(QcFlag)


def test_a_full_disk_does_not_silence_it_but_no_port_is_an_error(node, logger, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(nmea, "write_atomically", full)
    assert "No space left" in once(node, logger)["problem"]
    assert types(logger.report()) == REPORT
    with pytest.raises(PolarpulseError, match="No such file"):
        nmea.run_link(context_of(node, once=True), NmeaSettings(to=f"nmea://{node}/absent"))


def test_polled_it_speaks_only_when_asked_and_always_answers(node, logger):
    settings = NmeaSettings(to=f"nmea://{logger.port}", polled=True)
    assert nmea.run_link(context_of(node, once=True), settings)["sent"] == 0
    add_cycles(node, 1)
    with linked(node, logger, polled=True):
        answer = logger.report(b"noise" * 50 + b"$PPLSQ*4E\r\n")
        assert (types(answer), answer[0][1], answer[-1][1:3], answer[-1][4]) == (REPORT, "6", ["0", "0"], "0")
        (node / "records.sqlite").unlink()
        wait_for(lambda: logger.report(b"$PPLSQ\r") == [["S", "0", "1", "", ""]])
