import subprocess

import pytest
import serial

from edge.contracts.errors import PolarpulseError
from hw_sim.testing import Modem
from tests.support.commands import command
from tests.support.waiting import wait_for


def ask(line, sent, until=b"OK\r\n"):
    line.write(sent)
    return line.read_until(until).replace(sent, b"", 1).split()


def opened(port):
    return serial.Serial(str(port), 19_200, timeout=120)


def write(line, payload, checksum):
    assert ask(line, b"AT+SBDWB=%d\r" % len(payload), b"READY\r\n") == [b"READY"]
    return ask(line, payload + checksum)[0]


def test_it_keeps_to_the_modems_rules_and_its_traps():
    with Modem() as modem, opened(modem.port) as line:
        assert ask(line, b"AT\nAT\r", b"ERROR\r\n") == [b"ERROR"]
        # Unanswered, as flow control is still on.
        assert ask(line, b"AT+SBDIX\rAT&K0\r") == [b"OK"]
        assert ask(line, b"AT+SBDWB=341\r") == [b"3", b"OK"]
        assert write(line, b"hello", b"\x14\x02") == b"2"
        assert write(line, b"hello", b"\x02\x14") == b"0"
        modem.sequence = 65_535
        assert ask(line, b"AT+SBDIX\r")[:3] == [b"+SBDIX:", b"0,", b"65535,"]
        assert ask(line, b"AT+SBDIX\r")[2] == b"0,"
        ask(line, b"AT+SBDD0\r")
        ask(line, b"AT+SBDIX\r")
        assert write(line, b"RB", b"\x00\x94") == b"0"
        ask(line, b"AT+SBDIX\r")
        assert modem.delivered == [b"hello", b"hello"]
        modem.write_timeout_s = 0
        assert ask(line, b"AT+SBDWB=5\r") == [b"READY", b"1", b"OK"]


def test_mistakes_are_refused(tmp_path):
    with pytest.raises(PolarpulseError, match="there are gateway-timeout"):
        Modem(["rain"])
    with pytest.raises(PolarpulseError, match="exists already"):
        Modem(port=tmp_path)


def test_the_command_delivers_sbd_files_and_takes_its_port_away(tmp_path):
    port, inbox = tmp_path / "tty", tmp_path / "inbox"
    # What is left of an earlier session, whose first message has been taken away.
    inbox.mkdir()
    (inbox / "300000000000000_000001.sbd").write_bytes(b"earlier")
    with subprocess.Popen(command("hw-sim", "modem", port, "--out", inbox, "--fail", "busy")) as running:
        try:
            wait_for(port.exists)
            with opened(port) as line:
                ask(line, b"AT&K0\r")
                write(line, b"hello", b"\x02\x14")
                assert [ask(line, b"AT+SBDIX\r")[1] for _ in range(2)] == [b"35,", b"0,"]
        finally:
            running.terminate()
    assert (running.returncode, port.is_symlink()) == (0, False)
    assert {path.name: path.read_bytes() for path in inbox.iterdir()} == {
        "300000000000000_000001.sbd": b"earlier",
        "300000000000000_000002.sbd": b"hello",
    }
