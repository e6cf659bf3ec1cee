"""How the node performed before an update. Probation compares the update with this."""

from contextlib import closing, suppress
from pathlib import Path
from time import thread_time
from typing import TYPE_CHECKING, Any

import numpy as np

from edge.contracts.errors import PolarpulseError
from edge.contracts.manifest import feature_count
from edge.contracts.particles import UNLABELLED
from edge.contracts.settings import DATABASE_FILE
from edge.records.schema import explained, open_database, unpack_block

if TYPE_CHECKING:
    from edge.pulses.classifier import Classifier

_TIMED_PULSES, _TIMINGS = 64, 5
_RECENT_BLOCKS = 16
# Fewer pulses than this show nothing about an update.
MIN_PULSES = 100


def relative_cost(new: "Classifier", old: "Classifier") -> float:
    """Timed in turns, so that the processor's clock and its other work affect both equally."""
    timings = np.array([[_cost_s(new), _cost_s(old)] for _ in range(_TIMINGS)]).min(axis=0)
    return float(timings[0] / timings[1]) if timings.all() else 1.0


def _cost_s(classifier: "Classifier") -> float:
    manifest = classifier.bundle.manifest
    channels = len(manifest.instrument.channels)
    shape = np.zeros((_TIMED_PULSES, manifest.encoding.framing.bins, channels), np.int8)
    summary = np.zeros((_TIMED_PULSES, feature_count(channels)), np.float32)
    started = thread_time()
    classifier.decide(shape, summary)
    return thread_time() - started


def classified_fraction(node: Path) -> float:
    """Of the pulses classified most recently, those that got a class. 0 if there are too few to say."""
    query = "SELECT columns, particles, data FROM blocks JOIN layouts ON layouts.id = layout"
    blocks = _rows(node, f"{query} ORDER BY blocks.id DESC LIMIT {_RECENT_BLOCKS}")
    labels = np.concatenate([np.empty(0), *(unpack_block(*block).label for block in blocks)])
    labels = labels[labels != UNLABELLED]
    return float(np.mean(labels >= 0)) if len(labels) >= MIN_PULSES else 0.0


def latest_run(node: Path) -> tuple[int, float]:
    """Its id, and the particles that it found in a second."""
    rate = "coalesce(particles * sample_rate_hz / samples_read, 0)"
    rows = _rows(node, f"SELECT id, {rate} FROM runs ORDER BY id DESC LIMIT 1")
    return (rows[0][0], rows[0][1]) if rows else (0, 0.0)


def particles_after(node: Path, run: int) -> int | None:
    """None if the records hold no later run."""
    rows = _rows(node, "SELECT sum(particles) FROM runs WHERE id > ?", run)
    return rows[0][0] if rows else None


def _rows(node: Path, query: str, *parameters: object) -> list[Any]:
    """Damaged records are no reason to refuse an update."""
    path = node / DATABASE_FILE
    with suppress(PolarpulseError), explained(path), closing(open_database(path, writable=False)) as database:
        return database.execute(query, parameters).fetchall()
    return []
