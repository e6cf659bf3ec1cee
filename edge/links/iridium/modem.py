"""One message out through a RockBLOCK 9602 or 9603, by its AT commands."""

import re
import threading
import time
from dataclasses import dataclass

import serial

from edge.links.serial_port import LineError

# A session normally takes 10 to 60 s. The modem looks for signal for up to 50 s.
COMMAND_S, SIGNAL_S, SESSION_S = 10.0, 60.0, 300.0
# Drivers disagree on 3 to 5. Taking those for failures at worst sends a message twice, which the shore sees.
_DELIVERED = (0, 1, 2)
_STATUSES = {
    12: "the gateway says that the message has too many segments",
    14: "the gateway says that a segment has the wrong size",
    15: "the gateway denies access; check the line rental and the credit",
    16: "the modem is locked; ask the airtime provider",
    17: "the gateway did not answer",
    18: "the radio link dropped",
    32: "there is no network service; check that the antenna sees the sky",
    35: "the modem is busy",
    36: "the network asks for three minutes' wait",
}
_NOT_BY_RETRYING = (12, 14, 15, 16)
# After any other failure the message may have arrived, and be charged for, all the same.
_NEVER_LEFT = (*_NOT_BY_RETRYING, 32, 35, 36)
_WRITE_FAULTS = {"1": "did not all arrive", "2": "arrived damaged", "3": "has a size that it does not take"}
_MAX_LINE_BYTES = 1000
_FIRST_SOUND_FIRMWARE = 13001


@dataclass(frozen=True)
class SbdSession:
    status: int
    # Of a message for the buoy, which every session fetches, and is charged for, whether it is wanted or not.
    received_bytes: int

    @property
    def delivered(self) -> bool:
        return self.status in _DELIVERED

    @property
    def never_left(self) -> bool:
        return self.status in _NEVER_LEFT

    @property
    def least_wait_s(self) -> float:
        return 3600 if self.status in _NOT_BY_RETRYING else 180 if self.status == 36 else 0

    @property
    def problem(self) -> str:
        return f"{_STATUSES.get(self.status, 'the session failed')} (status {self.status})"


class SbdModem:
    """Whatever goes wrong short of a session's own reply raises LineError."""

    def __init__(self, line: serial.Serial, stop: threading.Event) -> None:
        self._line, self._stop = line, stop

    def load(self, payload: bytes) -> None:
        """Have the payload ready to send, which costs nothing. The modem may have lost power since last."""
        # Noise on an idle line spoils the first command.
        self._command("AT", "OK|ERROR")
        self._command("AT&K0", "OK")
        # Three wires carry no DTR either.
        self._command("AT&D0", "OK|ERROR")
        if self._query("AT+CSQ", r"\+CSQ: ?(\d)", SIGNAL_S)[1] == "0":
            raise LineError(f"{self._line.port}: there is no signal; check that the antenna sees the sky")
        self._require_network_time()
        if (reply := self._command(f"AT+SBDWB={len(payload)}", "READY|3")[0]) == "READY":
            self._line.write(payload + (sum(payload) & 0xFFFF).to_bytes(2, "big"))
            reply = self._await("the message", "[0-3]", COMMAND_S)[0]
        if reply != "0":
            raise LineError(
                f"{self._line.port}: the modem says the message {_WRITE_FAULTS[reply]}; check the cable"
            )
        self._await("the message", "OK", COMMAND_S)

    def _require_network_time(self) -> None:
        """Old firmware can lock up in a session begun without it (Iridium's bulletin of 7 May 2013)."""
        version = self._command("AT+CGMR", r"Call Processor Version: *TA(\d+).*|OK|ERROR")[1]
        if version is None:
            return
        self._await("AT+CGMR", "OK", COMMAND_S)
        if int(version) < _FIRST_SOUND_FIRMWARE:
            network_time = self._query("AT-MSSTM", r"-MSSTM: *(.*)", COMMAND_S)[1]
            if not re.fullmatch("[0-9a-fA-F]{8}", network_time):
                raise LineError(
                    f"{self._line.port}: there is no network time yet; check that the antenna sees the sky"
                )

    def transmit(self) -> SbdSession:
        found = self._query("AT+SBDIX", r"\+SBDIX:" + ",".join([r" *(\d+)"] * 6), SESSION_S)
        return SbdSession(int(found[1]), int(found[5]) if found[3] == "1" else 0)

    def clear(self) -> None:
        """Or the next session, whoever starts it, would send the message again."""
        self._query("AT+SBDD0", "[01]", COMMAND_S)

    def _query(self, command: str, answer: str, patience_s: float) -> re.Match[str]:
        found = self._command(command, answer, patience_s)
        self._await(command, "OK", COMMAND_S)
        return found

    def _command(self, command: str, answer: str, patience_s: float | None = None) -> re.Match[str]:
        self._line.reset_input_buffer()
        self._line.write(f"{command}\r".encode())
        return self._await(command, answer, patience_s or COMMAND_S)

    def _await(self, subject: str, answer: str, patience_s: float) -> re.Match[str]:
        """Echoes, ring alerts and whatever else is not the answer are passed over."""
        deadline, received = time.monotonic() + patience_s, b""
        while time.monotonic() < deadline and not self._stop.is_set():
            received = received[-_MAX_LINE_BYTES:] + self._line.read_until(b"\n", _MAX_LINE_BYTES)
            if received.endswith(b"\n"):
                text, received = received.decode("ascii", "replace").strip().rpartition("\r")[2], b""
                if found := re.fullmatch(answer, text):
                    return found
                if text == "ERROR":
                    raise LineError(f"{self._line.port}: the modem refused {subject}; is it a 9602 or 9603?")
        raise LineError(
            f"{self._line.port}: the modem did not answer {subject}; check its power, its cable and the baud"
        )
