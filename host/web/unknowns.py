"""`host unknowns`: a page that shows the clusters of unknown waveforms, and class folders to retrain on."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.contracts.errors import PolarpulseError
from edge.contracts.files import replacing
from edge.contracts.sidecar import Sidecar, write_sidecar
from edge.records.reader import Records, Run
from host.store.selection import iso
from host.web import markup
from host.web.charts import colours_of, polarisation_chart, pulses_chart
from host.web.clusters import Clusters, find_clusters

PAGE = "clusters.html"
_EXAMPLES = 4
# In pulse widths: the quiet between two waveforms, and that at the start in which the trigger settles.
_SPACING_WIDTHS, _LEAD_WIDTHS = 4, 100
_MAD_TO_SIGMA = 1.4826


def export_unknowns(node: Path, out: Path, chosen: Sequence[int] = ()) -> dict[str, Any]:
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
    dates = {"first_utc": iso(clusters.first_utc), "last_utc": iso(clusters.last_utc)}
    return {
        "clusters": described,
        "model_id": clusters.model_id,
        **dates,
        "origins": origins,
        "out": str(out),
    }


def _describe(clusters: Clusters, number: int) -> dict[str, Any]:
    own = {name: values[clusters.number == number] for name, values in clusters.columns.items()}
    height = np.max([np.abs(values) for name, values in own.items() if name.startswith("height_")], axis=0)
    return {
        "cluster": number,
        "waveforms": len(height),
        "height": float(np.median(height)),
        "width_s": float(np.median(own["width_s"])),
    }


def _sections(clusters: Clusters, described: list[dict[str, Any]], origin: str) -> Iterator[str]:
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
    scatter = polarisation_chart(clusters.columns, labels, colours_of(names), unit, origin)
    yield markup.image(scatter, "The waveforms' polarisation, coloured by cluster")
    for number, name in enumerate(names, start=1):
        rows = np.flatnonzero(clusters.number == number)
        rows = rows[np.argsort(-clusters.typicality[rows], kind="stable")]
        run = clusters.runs[rows[0]]
        # One run's, so that they share a time axis.
        rows = rows[[clusters.runs[row] is run for row in rows]]
        signals = {
            f"{at / len(rows):.0%} are more typical": clusters.waveforms[rows[at]]
            * run.instrument.units_per_count
            for at in range(0, len(rows), math.ceil(len(rows) / _EXAMPLES))
        }
        sample_s = 1 / run.instrument.sample_rate_hz
        chart = pulses_chart(signals, run.instrument.channels, sample_s, f"signal ({unit})", run.origin)
        yield markup.element("h2", name.capitalize()) + markup.image(chart, f"Waveforms of {name}")


def _write_class(clusters: Clusters, members: NDArray[np.bool_], folder: Path) -> None:
    """A recording for each run."""
    described = {"sample_rate_hz", "channels", "unit", "units_per_count", "clip_counts", "optics"}
    for run, rows in groupby(np.flatnonzero(members), key=lambda row: clusters.runs[row]):
        path = folder / f"run-{run.id:05}.npy"
        with replacing(path) as scratch:
            np.save(scratch, _spliced([clusters.waveforms[row] for row in rows], run))
        known = run.instrument.model_dump(include=described)
        write_sidecar(path, Sidecar(origin=run.origin, calibration=run.instrument.calibration, **known))


def _spliced(waveforms: list[NDArray[np.float32]], run: Run) -> NDArray[np.float32]:
    """One continuous recording: each waveform on a common baseline, with noise like its own in between.

    Beside continuous recordings, a network would know cut windows by their framing alone.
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
