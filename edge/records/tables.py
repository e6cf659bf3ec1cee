"""A commit, as rows."""

import json
import sqlite3
from collections.abc import Iterator
from typing import Any

import numpy as np

from edge.contracts.bundle import Bundle
from edge.contracts.particles import Particles
from edge.quantify.interval_builder import IntervalRow
from edge.records.clock import TimeAnchor, boot_id
from edge.records.commit import Commit, Event, RunEntry
from edge.records.schema import pack_block

EVENTS_KEPT = 10_000
# A block is copied three times on its way to the disk, which is cheap while it stays in the cache.
_BLOCK_BYTES = 100_000
# A loop of restarts must not flush out the log, so an event that comes round again this soon is one row.
_REPEAT_WITHIN_NS, _REPEAT_AMONG = 600 * 10**9, 8
# A synchronised clock that moves less than this against the monotonic one has not been stepped.
_STEP_NS = 10**9 // 2


class Tables:
    """Writes inside the caller's transaction, and is of no further use if that is rolled back."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._execute, self._execute_many = database.execute, database.executemany
        self._models = {row[0] for row in self._execute("SELECT id FROM models")}

    def insert(self, table: str, **row: Any) -> int:
        query = f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
        return self._execute(query, tuple(row.values())).lastrowid or 0

    def write(self, commit: Commit, run: RunEntry, run_id: int) -> None:
        for batches in _in_blocks(commit.batches):
            self._write_block(batches, commit.model, run, run_id)
        self._execute_many(
            "INSERT INTO label_counts VALUES (?, ?) "
            "ON CONFLICT (label) DO UPDATE SET particles = particles + excluded.particles",
            commit.labels().items(),
        )
        for interval in commit.intervals.values():
            self._write_interval(interval, run_id)
        for change in commit.alerts:
            self.insert("alerts", run=run_id, **change._asdict())
        for key, value in commit.memory.items():
            self._execute("INSERT OR REPLACE INTO memory VALUES (?, ?)", (key, json.dumps(value)))
        if commit.gaps:
            latest = self._execute("SELECT coalesce(max(id), 0) FROM blocks").fetchone()[0]
            self.insert("gaps", run=run_id, after_block=latest, data=np.array(commit.gaps, "<i8").tobytes())
        for anchor in commit.anchors:
            self._write_anchor(anchor, run_id, run.description["boot_id"])
        for sample, time_s, counts, reserved in commit.waveforms:
            data = counts.astype("<f4").tobytes()
            row = {"sample": sample, "time_s": time_s, "reserved": reserved, "size": len(data), "data": data}
            self.insert("waveforms", run=run_id, **row)

    def account(self, commit: Commit, run: RunEntry, run_id: int, grown_bytes: int) -> None:
        self._execute(
            "UPDATE runs SET samples_read = samples_read + ?, samples_lost = samples_lost + ?, "
            "samples_blind = samples_blind + ?, particles = particles + ?, "
            "particles_dropped = particles_dropped + ?, grown_bytes = grown_bytes + ?, health = ?, "
            "ending = ? WHERE id = ?",
            (
                *(now - before for now, before in zip(commit.counters, run.committed, strict=True)),
                sum(map(len, commit.batches)) + commit.dropped,
                commit.dropped,
                grown_bytes,
                json.dumps(commit.health),
                commit.ending,
                run_id,
            ),
        )

    def log(self, event: Event, run_id: int | None) -> None:
        message = event.message.encode(errors="replace").decode()
        before = self._execute(
            "SELECT id, repeats FROM (SELECT * FROM events ORDER BY id DESC LIMIT ?) "
            "WHERE kind = ? AND message = ? AND abs(utc_ns - ?) < ?",
            (_REPEAT_AMONG, event.kind, message, event.utc_ns, _REPEAT_WITHIN_NS),
        ).fetchone()
        same, repeats = before or (0, 0)
        row = {"frame": event.frame, "kind": event.kind, "message": message, "utc_ns": event.utc_ns}
        latest = self.insert("events", run=run_id, boot_id=boot_id(), repeats=repeats + 1, **row)
        self._execute("DELETE FROM events WHERE id = ?", (same,))
        # Repeats leave holes in the ids, so these say only when it is worth counting the rows.
        if latest > EVENTS_KEPT:
            self._execute(
                "DELETE FROM events WHERE id <= (SELECT id FROM events ORDER BY id DESC LIMIT 1 OFFSET ?)",
                (EVENTS_KEPT,),
            )

    def _write_block(
        self, batches: list[Particles], model: Bundle | None, run: RunEntry, run_id: int
    ) -> None:
        layout, data = pack_block(batches)
        self._execute("INSERT OR IGNORE INTO layouts (columns) VALUES (?)", (layout,))
        self.insert(
            "blocks",
            run=run_id,
            model=self._model_id(model),
            calibration=run.calibration_id,
            layout=self._execute("SELECT id FROM layouts WHERE columns = ?", (layout,)).fetchone()[0],
            particles=sum(map(len, batches)),
            first_position=float(batches[0].position[0]),
            last_position=float(batches[-1].position[-1]),
            data=data,
        )

    def _model_id(self, model: Bundle | None) -> str | None:
        if model and model.model_id not in self._models:
            self._models.add(model.model_id)
            manifest = model.manifest
            self.insert(
                "models",
                id=model.model_id,
                name=manifest.name,
                origin=manifest.origin,
                classes=json.dumps(manifest.classes),
                manifest=manifest.model_dump_json(),
            )
        return model.model_id if model else None

    def _write_interval(self, interval: IntervalRow, run_id: int) -> None:
        number, first_frame, end_frame, model, closed, (faults, tested, dead), statistics = interval
        # An update leaves the index alone, which spares the card a page.
        self._execute(
            "INSERT INTO intervals VALUES (NULL, ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10) "
            "ON CONFLICT (run, number) DO UPDATE SET end_frame = ?4, model = ?5, closed = ?6, faults = ?7, "
            "tested = ?8, dead_channels = ?9, statistics = ?10",
            (
                *(run_id, number, first_frame, end_frame, self._model_id(model), closed),
                *(int(faults), int(tested), json.dumps(sorted(dead)), statistics),
            ),
        )

    def _write_anchor(self, anchor: TimeAnchor, run_id: int, boot: str | None) -> None:
        self.insert("anchors", run=run_id, **anchor._asdict())
        if anchor.quality != "synchronised" or boot is None:
            return
        offset_ns = anchor.utc_ns - anchor.monotonic_ns
        query = "SELECT offset_ns FROM clock_fixes WHERE boot_id = ? ORDER BY monotonic_ns DESC LIMIT 1"
        last = self._execute(query, (boot,)).fetchone()
        if last is None or abs(last[0] - offset_ns) > _STEP_NS:
            self.insert("clock_fixes", boot_id=boot, monotonic_ns=anchor.monotonic_ns, offset_ns=offset_ns)


def _in_blocks(batches: list[Particles]) -> Iterator[list[Particles]]:
    block: list[Particles] = []
    size = 0
    for batch in batches:
        block.append(batch)
        if (size := size + batch.nbytes) >= _BLOCK_BYTES:
            yield block
            block, size = [], 0
    if block:
        yield block
