"""The link to a buoy's own logger: sentences down a serial line, as intervals close or when it asks."""

import re
import sqlite3
import time
from collections.abc import Iterator
from typing import Any

import serial
from pydantic import BaseModel, ValidationError

from edge.console import note
from edge.contracts.errors import PolarpulseError
from edge.contracts.files import write_atomically
from edge.contracts.serial_links import NmeaSettings
from edge.links.duty import Duty
from edge.links.nmea import sentences
from edge.links.serial_port import LineError, open_port
from edge.records.outbox import Outbox
from edge.records.reader import Records
from edge.records.satellite import alert_entry

LOOK_EVERY_S = 1.0
REOPEN_AFTER_S = 5.0
# A logger wants the present. Further behind than this, as on a line too slow, older intervals are skipped.
MOST_BEHIND = 60


class _Place(BaseModel):
    version: int = 2
    database: str | None = None
    last_interval: int = 0
    last_alert: int = 0
    # Of those two rows. Version 1 has none.
    marks: list[str] | None = None

    def marks_in(self, outbox: Outbox) -> list[str]:
        return [
            outbox.position("interval", self.last_interval).mark,
            outbox.position("alert", self.last_alert).mark,
        ]


def run_link(duty: Duty, settings: NmeaSettings) -> dict[str, Any]:
    talker = _Talker(duty, settings)
    while not duty.stop.is_set():
        try:
            with open_port(settings.port, settings.baud) as line:
                talker.problem = None
                talker.serve(line)
        except LineError as error:
            if duty.once:
                raise
            talker.complain(str(error))
        if duty.once or duty.stop.wait(REOPEN_AFTER_S):
            break
    return {"sent": talker.sent, "problem": talker.problem}


class _Talker:
    def __init__(self, duty: Duty, settings: NmeaSettings) -> None:
        self._duty, self._polled, self._path = duty, settings.polled, duty.state_file(settings.to)
        try:
            self._place = _Place.model_validate_json(self._path.read_bytes())
        except (FileNotFoundError, ValidationError):
            self._place = _Place()
        self.sent = 0
        self.problem: str | None = None

    def serve(self, line: serial.Serial) -> None:
        heard, look_at = b"", 0.0
        while not self._duty.stop.is_set():
            if not self._polled and time.monotonic() >= look_at:
                self._say(line, self._news())
                look_at = time.monotonic() + LOOK_EVERY_S
            if self._duty.once:
                return
            *lines, heard = re.split(rb"[\r\n]", heard + line.read(line.in_waiting or 1))
            heard = heard[-sentences.MAX_SENTENCE_BYTES :]
            # Polls that piled up while the last answer went out get one answer.
            if any(map(sentences.is_poll, lines)):
                self._say(line, self._answer())

    def _say(self, line: serial.Serial, said: Iterator[bytes]) -> None:
        for sentence in said:
            line.write(sentence)
            # A place is kept only once its sentences have left.
            line.flush()
            self.sent += 1
            if self._duty.stop.is_set():
                return

    def _news(self) -> Iterator[bytes]:
        place = self._place
        try:
            with Records(self._duty.node) as records:
                outbox = Outbox(records, self._duty.is_running)
                latest = outbox.ends["interval"]
                # A new database, or one that was put back from a backup.
                if place.database != outbox.database or place.marks not in (None, place.marks_in(outbox)):
                    yield from map(sentences.alert_sentence, records.raised_alerts())
                    place.database, place.last_alert = outbox.database, outbox.ends["alert"]
                    place.last_interval = max(latest - 1, 0)
                    self._save(outbox)
                for row in outbox.rows("alert", place.last_alert, MOST_BEHIND):
                    yield sentences.alert_sentence(alert_entry(row))
                    place.last_alert = row["id"]
                    self._save(outbox)
                for row in outbox.rows(
                    "interval", max(place.last_interval, latest - MOST_BEHIND), MOST_BEHIND
                ):
                    yield from self._interval(outbox, row)
                    yield self._status(len(records.raised_alerts()))
                    place.last_interval = row["id"]
                    self._save(outbox)
        except PolarpulseError as error:
            self.complain(str(error))

    def _answer(self) -> Iterator[bytes]:
        """It always ends with the status, so a logger knows when to stop listening."""
        alerts = None
        try:
            with Records(self._duty.node) as records:
                yield from map(sentences.alert_sentence, raised := records.raised_alerts())
                alerts = len(raised)
                outbox = Outbox(records, self._duty.is_running)
                for row in outbox.rows("interval", outbox.ends["interval"] - 1, 1):
                    yield from self._interval(outbox, row)
        except PolarpulseError as error:
            self.complain(str(error))
        yield self._status(alerts)

    def _interval(self, outbox: Outbox, row: sqlite3.Row) -> list[bytes]:
        try:
            return list(sentences.interval_sentences(row["id"], outbox.figures(row)))
        # A damaged interval must not hold up those after it.
        except Exception as error:
            self.complain(str(error))
            return []

    def _status(self, alerts: int | None) -> bytes:
        vitals = self._duty.vitals()
        has_problem = bool(vitals["problem"]) or alerts is None
        return sentences.status_sentence(vitals["running"], has_problem, vitals["days_left"], alerts)

    def _save(self, outbox: Outbox) -> None:
        self._place.marks = self._place.marks_in(outbox)
        try:
            write_atomically(self._path, self._place.model_dump_json().encode())
        # The logger is then the only record that still grows, so talk on.
        except OSError as error:
            self.complain(f"{self._path}: {error.strerror}; after a restart some sentences will go again")

    def complain(self, problem: str) -> None:
        if problem != self.problem and not self._duty.once:
            note(problem)
        self.problem = problem
