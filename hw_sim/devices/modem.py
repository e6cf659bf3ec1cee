"""A RockBLOCK 9603 on a pseudo-terminal, with the gateway behind it and the ways in which both fail."""

import os
import random
import re
import select
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path

from edge.contracts.errors import PolarpulseError
from hw_sim.devices.serial_line import SerialDevice

IMEI = "300000000000000"
MAX_OUT_BYTES = 340
# The ways in which a session fails, by the status that the modem reports.
STATUSES = {"gateway-timeout": 17, "link-dropped": 18, "no-service": 32, "busy": 35, "wait": 36, "locked": 16}
# no-signal: no bars. corrupt: a byte of the message changes on the wire. lost-ack: the gateway has it, but
# the modem says that the link dropped. brownout: the gateway has it, and the modem restarts in silence.
FAILURES = (*STATUSES, "no-signal", "corrupt", "lost-ack", "brownout")
_TRANSIENT = tuple(name for name in FAILURES if name != "locked")


class Modem(SerialDevice):
    """Open `port` as a serial port. `delivered` is what the gateway has received.

    `failures` apply to the next attempts in turn, and then a `failure_rate` of attempts fail at random.
    A failure may also be a number, which is the status to report.
    """

    def __init__(
        self,
        failures: Iterable[str | int] = (),
        *,
        failure_rate: float = 0,
        seed: int = 0,
        session_s: float = 0,
        port: Path | None = None,
        on_delivery: Callable[[int, bytes], object] = lambda _sequence, _payload: None,
    ) -> None:
        self.failures = deque(failures)
        for failure in self.failures:
            if isinstance(failure, str) and failure not in FAILURES:
                raise PolarpulseError(f"no failure is called '{failure}'; there are {', '.join(FAILURES)}")
        self.delivered: list[bytes] = []
        self.commands: list[str] = []
        # Messages for the buoy. Each session fetches one.
        self.mailbox: deque[bytes] = deque()
        # The number of the next message, which wraps.
        self.sequence = 0
        # Without these there is no service, and no answer.
        self.sees_sky, self.powered = True, True
        self.firmware, self.has_network_time = "TA16005", True
        # How long the modem waits for the rest of a message.
        self.write_timeout_s = 60.0
        self._failure_rate, self._random = failure_rate, random.Random(seed)
        self._session_s, self._on_delivery = session_s, on_delivery
        super().__init__(port)

    def _restart(self) -> None:
        self._received, self._outgoing = b"", b""
        self._echoes, self._flow_control = True, True
        # The length of the message being written, and when the modem gives up on it.
        self._writing: tuple[int, float] | None = None

    def _serve(self) -> None:
        while not self._unplugged.is_set():
            if select.select([self._master], [], [], 0.02)[0]:
                self._received += os.read(self._master, 4096)
            if not self.powered:
                self._restart()
            while self._take_message() if self._writing else self._take_command():
                pass

    def _reply(self, *lines: object) -> None:
        os.write(self._master, "".join(f"\r\n{line}\r\n" for line in lines).encode())

    def _takes_failure(self, *names: str) -> bool:
        if self.failures and self.failures[0] in names:
            self.failures.popleft()
            return True
        return False

    def _take_command(self) -> bool:
        """Only a carriage return ends a command."""
        line, end, rest = self._received.partition(b"\r")
        if not end:
            return False
        self._received = rest
        if self._echoes:
            os.write(self._master, line + end)
        self.commands.append(command := line.decode("latin-1").upper())
        if command in ("AT", "ATE0", "ATE1", "AT&D0", "AT&K0", "AT&K3"):
            self._echoes = {"ATE0": False, "ATE1": True}.get(command, self._echoes)
            self._flow_control = {"AT&K0": False, "AT&K3": True}.get(command, self._flow_control)
            self._reply("OK")
        elif self._flow_control and command.startswith("AT+SBD"):
            # Three wires carry no RTS, so with flow control on the answer never comes.
            pass
        elif command == "AT+CGMR":
            self._reply(f"Call Processor Version: {self.firmware}", "Modem DSP Version: 1.7 svn: 2358", "OK")
        elif command == "AT-MSSTM":
            self._reply(f"-MSSTM: {'5d7c1a20' if self.has_network_time else 'no network service'}", "OK")
        elif command == "AT+CSQ":
            self._reply(f"+CSQ:{0 if not self.sees_sky or self._takes_failure('no-signal') else 4}", "OK")
        elif found := re.fullmatch(r"AT\+SBDWB=(\d{1,4})", command):
            self._begin_message(int(found[1]))
        elif command == "AT+SBDIX":
            self._session()
        elif command == "AT+SBDD0":
            self._outgoing = b""
            self._reply(0, "OK")
        elif command:
            self._reply("ERROR")
        return True

    def _begin_message(self, length: int) -> None:
        if 1 <= length <= MAX_OUT_BYTES:
            self._writing = length, time.monotonic() + self.write_timeout_s
            self._reply("READY")
        else:
            self._reply(3, "OK")

    def _take_message(self) -> bool:
        assert self._writing
        length, deadline = self._writing
        if len(self._received) < length + 2:
            if time.monotonic() > deadline:
                self._received, self._writing = b"", None
                self._reply(1, "OK")
            return False
        message, (high, low) = self._received[:length], self._received[length : length + 2]
        self._received, self._writing = self._received[length + 2 :], None
        is_intact = not self._takes_failure("corrupt") and sum(message) % 65_536 == 256 * high + low
        self._outgoing = message if is_intact else b""
        self._reply(0 if is_intact else 2, "OK")
        return True

    def _session(self) -> None:
        self._unplugged.wait(self._session_s)
        failure = self.failures.popleft() if self.failures else None
        if failure is None and self._random.random() < self._failure_rate:
            failure = self._random.choice(_TRANSIENT)
        if not self.sees_sky or failure == "no-signal":
            failure = "no-service"
        status = failure if isinstance(failure, int) else STATUSES.get(failure or "", 18 if failure else 0)
        sequence = self.sequence
        if status <= 2 or failure in ("lost-ack", "brownout"):
            self.sequence = (sequence + 1) % 65_536
            # The buffer stays full, so another session sends it again. "RB" addresses another RockBLOCK.
            if self._outgoing and not self._outgoing.startswith(b"RB"):
                self._on_delivery(sequence, self._outgoing)
                self.delivered.append(self._outgoing)
        if failure == "brownout":
            self._restart()
            return
        incoming = self.mailbox.popleft() if self.mailbox and status <= 2 else b""
        mail_status = 2 if status > 2 else int(bool(incoming))
        report = f"+SBDIX: {status}, {sequence}, {mail_status}, 0, {len(incoming)}, {len(self.mailbox)}"
        self._reply(*["SBDRING"] * bool(self.mailbox), report, "OK")
