"""`host unknowns`: the unknown waveforms that a node kept, clustered by a Gaussian mixture model.

The result is a page that shows the clusters, and class folders to retrain on.
"""

import math
import warnings
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import compress, groupby
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from edge.contracts.errors import PolarpulseError
from edge.contracts.files import replacing
from edge.contracts.manifest import Framing
from edge.contracts.particles import RESERVED_LABELS, UNKNOWN
from edge.contracts.settings import is_ashore
from edge.contracts.sidecar import write_sidecar
from edge.pulses.classifier import Classifier
from edge.pulses.scan import InMemory, scan
from edge.pulses.stokes import StokesSolver
from edge.records.clock import utc_from_microseconds
from edge.records.reader import Records, Run
from edge.updates.version_store import installed_model_id, model_path, read_installed_model
from host.export.waveforms import sidecar_of
from host.store.filters import RunClock, iso
from host.web import markup
from host.web.charts import polarisation_charts, pulse_chart

Columns = dict[str, NDArray[np.float32]]

MOST_WAVEFORMS = 5000
MOST_CLUSTERS = 8
# There is at most one cluster for every so many waveforms.
_WAVEFORMS_PER_CLUSTER = 20
# As a share of each feature's variance. It keeps one kind of particle from splitting over its fine structure.
_COVARIANCE_FLOOR = 0.02
PAGE = "clusters.html"
_EXAMPLES = 3
# In pulse widths: the quiet between two waveforms, and that at the start in which the trigger settles.
_SPACING_WIDTHS, _LEAD_WIDTHS = 4, 100
_MAD_TO_SIGMA = 1.4826


@dataclass(frozen=True)
class Clusters:
    """Everything has a row for each waveform, oldest first."""

    runs: list[Run]
    # (frames, channels) counts.
    waveforms: list[NDArray[np.float32]]
    # Those of the particle table.
    columns: Columns
    # From 1, the largest first.
    number: NDArray[np.intp]
    # The log density of its cluster at each waveform.
    log_density: NDArray[np.float64]
    # The model that rejects them all, and when the first and the last were kept.
    model_id: str
    first_utc: datetime
    last_utc: datetime

    @property
    def count(self) -> int:
        return int(self.number.max())


class _RunWaveform(NamedTuple):
    run: Run
    time_s: float
    counts: NDArray[np.float32]


def find_clusters(records: Records) -> Clusters:
    """Of the latest waveforms that the current model rejects, from runs with the last one's optics."""
    with_unknown = records.waveform_counts("unknown")
    runs = [run for run in records.runs().values() if run.id in with_unknown]
    if not runs:
        raise PolarpulseError(f"{records.node}: has kept no unknown waveforms; {_why_none(records)}")
    comparable = {"channels", "optics", "unit"}
    last = runs[-1].instrument.model_dump(include=comparable)
    runs = [run for run in runs if run.instrument.model_dump(include=comparable) == last]
    model_id, classifier = _current_model(records)
    kept = deque(
        (one for run in runs for one in _rejected(records, run, model_id, classifier)), MOST_WAVEFORMS
    )
    if not kept:
        raise PolarpulseError(
            f"{records.node}: has kept no waveform that its model, {model_id}, rejects; let it run for longer"
        )
    parts = [
        _measure(run, [one.counts for one in group]) for run, group in groupby(kept, lambda one: one.run)
    ]
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    number, log_density = _cluster(columns.pop("features").astype(float))
    first_utc, last_utc = (
        utc_from_microseconds(int(RunClock(records, one.run).locate(np.array([one.time_s]))[0][0]))
        for one in (kept[0], kept[-1])
    )
    waveforms = [one.counts for one in kept]
    return Clusters(
        [one.run for one in kept], waveforms, columns, number, log_density, model_id, first_utc, last_utc
    )


def _current_model(records: Records) -> tuple[str, Classifier | None]:
    """The installed one. A store on shore and a copy of the records know only which ran last."""
    installed = None if is_ashore(records.node) else installed_model_id(records.node)
    if installed and model_path(records.node, installed).is_file():
        return installed, Classifier(read_installed_model(records.node, installed))
    return installed or records.latest_model_id() or "none", None


def _rejected(
    records: Records, run: Run, model_id: str, classifier: Classifier | None
) -> Iterator[_RunWaveform]:
    """What an earlier model rejected is classified again, or left out if the current model is missing."""
    kept = [_RunWaveform(run, *one) for one in records.waveforms(run, "unknown")]
    by_frame = records.interval_models(run.id)
    starts_s = [frame / run.instrument.sample_rate_hz for frame in by_frame][1:]
    models = [*by_frame.values()] or [None]
    is_rejected = np.array([models[bisect_right(starts_s, one.time_s)] == model_id for one in kept], bool)
    if classifier and len(earlier := np.flatnonzero(~is_rejected)):
        is_rejected[earlier] = _is_unknown(classifier, run, [kept[at].counts for at in earlier])
    return compress(kept, is_rejected)


def _is_unknown(classifier: Classifier, run: Run, waveforms: list[NDArray[np.float32]]) -> list[bool]:
    try:
        classifier.bundle.require_fit(run.instrument)
    except PolarpulseError:
        return [False] * len(waveforms)
    source = InMemory.of_windows(run.instrument, f"run {run.id}", waveforms)
    return list(scan(source, classifier).particles().label == UNKNOWN)


def _why_none(records: Records) -> str:
    if not records.models():
        return "it has not yet run with a model"
    if any(each.field for each in records.manifests(records.latest_model_id()).values()):
        return "under a field model it keeps only those of a rising population"
    if unknown := records.totals()["labels"].get(RESERVED_LABELS[UNKNOWN]):
        return f"it met {unknown:,} unknown particles, so check that storage.waveforms_per_minute is above 0"
    return "its model has labelled no particle unknown, so there is nothing to review"


def _measure(run: Run, waveforms: list[NDArray[np.float32]]) -> Columns:
    instrument, channels = run.instrument, run.instrument.channels
    source = InMemory.of_windows(instrument, f"run {run.id}", waveforms)
    pulses = scan(source, framing=Framing(bins=1, windows_are_whole=True), unit=instrument.unit).pulses()
    heights = {f"height_{name}": pulses.heights[:, at] for at, name in enumerate(channels)}
    # Height, width, and each channel's share of the area.
    features = np.c_[pulses.summary[:, :2], pulses.summary[:, -len(channels) :]]
    stokes = StokesSolver(instrument)(pulses.areas)
    return {"features": features, "width_s": pulses.width_s, **heights, **stokes}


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
            GaussianMixture(count, reg_covar=_COVARIANCE_FLOOR, n_init=3, random_state=0).fit(features)
            for count in range(1, most + 1)
        ]
    best = min(mixtures, key=lambda mixture: mixture.bic(features))
    found = best.predict(features)
    rank = np.argsort(np.argsort(-np.bincount(found), kind="stable"))
    return rank[found] + 1, best.score_samples(features)


class ClusterSummary(TypedDict):
    cluster: int
    waveforms: int
    # Medians.
    height: float
    width_s: float


class UnknownsResult(TypedDict):
    clusters: list[ClusterSummary]
    model_id: str
    first_utc: str
    last_utc: str
    origins: Sequence[str]
    out: str


def export_unknowns(node: Path, out: Path, chosen: Sequence[int] = ()) -> UnknownsResult:
    """Make `out` a class folder of the chosen clusters. With none, it gets the page and one for each."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise PolarpulseError(f"{out}: already holds something; give --out a new folder")
    with Records(node) as records:
        clusters = find_clusters(records)
    if max(chosen, default=0) > clusters.count:
        raise PolarpulseError(f"{node}: has no cluster {max(chosen)}; its last is {clusters.count}")
    numbers = sorted(set(chosen)) or range(1, clusters.count + 1)
    described = [_describe(clusters, number) for number in numbers]
    origins = sorted({run.origin for run in clusters.runs})
    if chosen:
        _write_class(clusters, np.isin(clusters.number, chosen), out)
    else:
        with markup.saving_page(out / PAGE) as save:
            save(markup.page("Unknown particles", _sections(clusters, described, ", ".join(origins))))
        for number in numbers:
            _write_class(clusters, clusters.number == number, out / f"cluster-{number}")
    return {
        "clusters": described,
        "model_id": clusters.model_id,
        "first_utc": iso(clusters.first_utc),
        "last_utc": iso(clusters.last_utc),
        "origins": origins,
        "out": str(out),
    }


def _describe(clusters: Clusters, number: int) -> ClusterSummary:
    own = {name: values[clusters.number == number] for name, values in clusters.columns.items()}
    height = np.max([np.abs(values) for name, values in own.items() if name.startswith("height_")], axis=0)
    return {
        "cluster": number,
        "waveforms": len(height),
        "height": float(np.median(height)),
        "width_s": float(np.median(own["width_s"])),
    }


def _sections(clusters: Clusters, described: list[ClusterSummary], origin: str) -> Iterator[str]:
    unit, names = clusters.runs[-1].instrument.unit, [f"cluster {each['cluster']}" for each in described]
    yield markup.element(
        "p",
        f"{len(clusters.number):,} waveforms that model {clusters.model_id} rejects, kept from "
        f"{iso(clusters.first_utc)} to {iso(clusters.last_utc)} (origin: {origin}), grouped by height, "
        "width and polarisation. A tight cluster may be a new kind of particle; a loose one is often "
        "strays of known classes and overlapping pulses. To train on one, move its folder into DATA and "
        "give it a name.",
    )
    yield markup.table(
        ["", "waveforms", f"median height ({unit})", "median width (s)"],
        (
            [name, f"{each['waveforms']:,}", f"{each['height']:.3g}", f"{each['width_s']:.3g}"]
            for name, each in zip(names, described, strict=True)
        ),
    )
    labels = [names[number - 1] for number in clusters.number]
    yield markup.figures(polarisation_charts(clusters.columns, labels, names, unit, origin))
    for number, name in enumerate(names, start=1):
        rows = np.flatnonzero(clusters.number == number)
        rows = rows[np.argsort(-clusters.log_density[rows], kind="stable")]
        run = clusters.runs[rows[0]]
        # One run's, so that they share a time axis.
        rows = rows[[clusters.runs[row] is run for row in rows]]
        signals = {
            f"{at / len(rows):.0%} are more typical": clusters.waveforms[rows[at]]
            * run.instrument.units_per_count
            for at in range(0, len(rows), math.ceil(len(rows) / _EXAMPLES))
        }
        axes = run.instrument.channels, 1 / run.instrument.sample_rate_hz, unit, run.origin
        yield markup.element("h2", name.capitalize())
        yield markup.figures(pulse_chart(title, signal, *axes) for title, signal in signals.items())


def _write_class(clusters: Clusters, members: NDArray[np.bool_], folder: Path) -> None:
    """A recording for each run."""
    for run, rows in groupby(np.flatnonzero(members), key=lambda row: clusters.runs[row]):
        path = folder / f"run-{run.id:05}.npy"
        with replacing(path) as scratch:
            np.save(scratch, _spliced([clusters.waveforms[row] for row in rows], run))
        write_sidecar(path, sidecar_of(run))


def _spliced(waveforms: list[NDArray[np.float32]], run: Run) -> NDArray[np.float32]:
    """One continuous recording: each waveform on a common baseline, with noise like its own in between.

    Beside continuous recordings, a network would recognise segmented pulses by their framing alone.
    """
    width = math.ceil(run.instrument.pulse_samples or max(map(len, waveforms)))
    edge = max(2, width // 8)
    ends = np.array([[each[:edge], each[-edge:]] for each in waveforms if len(each) >= edge])
    noise = _MAD_TO_SIGMA * np.median(np.abs(np.diff(ends, axis=2)), axis=(0, 1, 2)) / math.sqrt(2)
    baseline, rng = np.median(ends, axis=(0, 1, 2)), np.random.default_rng(run.id)

    def quiet(widths: int) -> NDArray[np.float64]:
        return np.asarray(rng.normal(baseline, noise, (widths * width, len(baseline))))

    def levelled(waveform: NDArray[np.float32]) -> NDArray[np.float64]:
        # A neighbour may lift one end.
        levels = waveform[:edge].mean(axis=0), waveform[-edge:].mean(axis=0)
        return np.asarray(waveform + baseline - min(levels, key=lambda level: np.abs(level - baseline).sum()))

    parts = [part for each in waveforms for part in (levelled(each), quiet(_SPACING_WIDTHS))]
    return np.concatenate([quiet(_LEAD_WIDTHS), *parts], dtype=np.float32)
