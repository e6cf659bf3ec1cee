"""The unknown waveforms that a node kept, measured and sorted into clusters."""

import warnings
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import compress, groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.acquire.source import Windows
from edge.contracts.errors import PolarpulseError
from edge.contracts.manifest import Framing
from edge.contracts.particles import RESERVED_LABELS, UNKNOWN
from edge.contracts.settings import is_ashore
from edge.pulses.classifier import Classifier
from edge.pulses.front_end import FrontEnd, Pulses
from edge.pulses.stokes import StokesSolver
from edge.records.clock import utc_from_microseconds
from edge.records.reader import Records, Run
from edge.updates.models import installed_model_id, model_path, read_installed_model
from host.store.run_clock import RunClock

Columns = dict[str, NDArray[np.float32]]

MOST_WAVEFORMS = 5000
MOST_CLUSTERS = 8
# There is at most one cluster for every so many waveforms.
_WAVEFORMS_PER_CLUSTER = 20
# As a share of each feature's variance. It keeps one kind of particle from splitting over its fine structure.
_BLUR = 0.02


@dataclass(frozen=True)
class Clusters:
    """Everything has a row for each waveform, oldest first."""

    runs: list[Run]
    # (frames, channels) counts.
    waveforms: list[NDArray[np.float32]]
    # Those of TABLE.
    columns: Columns
    # From 1, the largest first.
    number: NDArray[np.intp]
    # The log density of its cluster at each waveform.
    typicality: NDArray[np.float64]
    # The model that rejects them all, and when the first and the last were kept.
    model_id: str
    first_utc: datetime
    last_utc: datetime

    @property
    def count(self) -> int:
        return int(self.number.max())


class _Kept(NamedTuple):
    run: Run
    time_s: float
    counts: NDArray[np.float32]


def find_clusters(records: Records) -> Clusters:
    """Of the latest waveforms that today's model rejects, from runs with the last one's optics."""
    with_unknown = records.waveform_counts("unknown")
    runs = [run for run in records.runs().values() if run.id in with_unknown]
    if not runs:
        raise PolarpulseError(f"{records.node}: has kept no unknown waveforms; {_why_none(records)}")
    comparable = {"channels", "optics", "unit"}
    last = runs[-1].instrument.model_dump(include=comparable)
    runs = [run for run in runs if run.instrument.model_dump(include=comparable) == last]
    model_id, classifier = _todays_model(records)
    kept = deque(
        (one for run in runs for one in _rejected(records, run, model_id, classifier)), MOST_WAVEFORMS
    )
    if not kept:
        raise PolarpulseError(
            f"{records.node}: has kept no waveform that its model, {model_id}, rejects; let it run for longer"
        )
    parts = [
        part
        for run, group in groupby(kept, key=lambda one: one.run)
        for part in _measure(run, [one.counts for one in group])
    ]
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    number, typicality = _cluster(columns.pop("features").astype(float))
    first_utc, last_utc = (
        utc_from_microseconds(int(RunClock(records, one.run).locate(np.array([one.time_s]))[0][0]))
        for one in (kept[0], kept[-1])
    )
    waveforms = [one.counts for one in kept]
    return Clusters(
        [one.run for one in kept], waveforms, columns, number, typicality, model_id, first_utc, last_utc
    )


def _todays_model(records: Records) -> tuple[str, Classifier | None]:
    """The installed one. A store on shore and a copy of the records know only which ran last."""
    installed = None if is_ashore(records.node) else installed_model_id(records.node)
    if installed and model_path(records.node, installed).is_file():
        return installed, Classifier(read_installed_model(records.node, installed))
    ran = records.rows("SELECT model FROM intervals WHERE model IS NOT NULL ORDER BY id DESC LIMIT 1")
    return installed or (ran[0][0] if ran else "none"), None


def _rejected(records: Records, run: Run, model_id: str, classifier: Classifier | None) -> Iterator[_Kept]:
    """What an earlier model rejected is put to today's, or left out if that is not at hand."""
    kept = [_Kept(run, *one) for one in records.waveforms(run, "unknown")]
    changes = records.rows("SELECT first_frame, model FROM intervals WHERE run = ? ORDER BY number", run.id)
    starts_s = [row[0] / run.instrument.sample_rate_hz for row in changes[1:]]
    models = [row[1] for row in changes] or [None]
    is_rejected = np.array([models[bisect_right(starts_s, one.time_s)] == model_id for one in kept], bool)
    if classifier and len(earlier := np.flatnonzero(~is_rejected)):
        is_rejected[earlier] = _is_unknown(classifier, run, [kept[at].counts for at in earlier])
    return compress(kept, is_rejected)


def _is_unknown(classifier: Classifier, run: Run, waveforms: list[NDArray[np.float32]]) -> list[bool]:
    try:
        classifier.bundle.require_fit(run.instrument)
    except PolarpulseError:
        return [False] * len(waveforms)
    manifest = classifier.bundle.manifest
    found: list[bool] = []

    def take(pulses: Pulses) -> None:
        found.extend(classifier.decide(pulses.shape, pulses.summary, pulses.flags).label == UNKNOWN)

    _scan(run, waveforms, take, manifest.encoding.framing, manifest.instrument.unit)
    return found


def _scan(
    run: Run,
    waveforms: list[NDArray[np.float32]],
    take: Callable[[Pulses], None],
    framing: Framing,
    unit: str,
) -> None:
    front_end = FrontEnd(run.instrument, f"run {run.id}", True, take)
    front_end.frame_with(framing, unit)
    front_end.push(Windows(np.concatenate(waveforms), np.cumsum([0, *map(len, waveforms)], dtype=np.int64)))
    front_end.finish()


def _why_none(records: Records) -> str:
    if not records.models():
        return "it has not yet run with a model"
    if unknown := records.totals()["labels"].get(RESERVED_LABELS[UNKNOWN]):
        return f"it met {unknown:,} unknown particles, so check that storage.waveforms_per_minute is above 0"
    return "its model has labelled no particle unknown, so there is nothing to review"


def _measure(run: Run, waveforms: list[NDArray[np.float32]]) -> list[Columns]:
    instrument, parts = run.instrument, []
    stokes, channels = StokesSolver(instrument), instrument.channels

    def take(pulses: Pulses) -> None:
        heights = {f"height_{name}": pulses.heights[:, at].copy() for at, name in enumerate(channels)}
        # Height, width, and each channel's share of the area.
        features = np.c_[pulses.summary[:, :2], pulses.summary[:, -len(channels) :]]
        parts.append(
            {"features": features, "width_s": pulses.width_s.copy(), **heights, **stokes(pulses.areas)}
        )

    _scan(run, waveforms, take, Framing(bins=1, windows_are_whole=True), instrument.unit)
    return parts


def _cluster(features: NDArray[np.float64]) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The mixture of Gaussians with the best Bayesian information criterion."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    most = min(len(features) // _WAVEFORMS_PER_CLUSTER, MOST_CLUSTERS)
    features = (features - features.mean(axis=0)) / np.maximum(features.std(axis=0), 1e-3)
    if most < 2:
        return np.ones(len(features), np.intp), -(features**2).sum(axis=1)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        mixtures = [
            GaussianMixture(count, reg_covar=_BLUR, n_init=3, random_state=0).fit(features)
            for count in range(1, most + 1)
        ]
    best = min(mixtures, key=lambda mixture: mixture.bic(features))
    found = best.predict(features)
    rank = np.argsort(np.argsort(-np.bincount(found), kind="stable"))
    return rank[found] + 1, best.score_samples(features)
