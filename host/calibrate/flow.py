"""The flow, from a recording of beads of known concentration, counted just as a node would count them."""

import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.acquire.source import Gap, Item, Source
from edge.contracts.documents import validate
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Flow, load_instrument
from edge.contracts.intervals import WARNINGS, QcFlag
from edge.contracts.particles import Particles, concatenate
from edge.quantify.abundance import estimate_abundances
from edge.quantify.recording import quantify_recording
from edge.quantify.unmixing import Z_INTERVAL
from host.calibrate.debris import debris_share
from host.calibrate.light import light_of
from host.calibrate.saving import require_own_or_new, save_flow
from host.readers.recordings import open_lab_recording

# Counting alone is then good to 5%.
FEWEST_BEADS = 400
# Of the standard's own concentration, after dilution.
STANDARD_UNCERTAINTY = 0.05
# A rate is unsteady if, between equal stretches, it varies beyond both this share and what chance explains.
_STRETCHES, _MOST_RATE_SPREAD, _FALSE_ALARMS = 10, 0.1, 1e-4
# By whether the flow is focused: the most debris among the pulses, and how many times as much may go unseen.
_MOST_DEBRIS, _UNSEEN_DEBRIS = {True: 0.15, False: 0.03}, {True: 1, False: 4}
_SPOILING = QcFlag.MERGED_PULSES | QcFlag.DEAD_CHANNEL | QcFlag.DEAD_SENSOR
_SPOILING |= QcFlag.INTERFERENCE | QcFlag.GLITCHES | QcFlag.FLOW_CHANGE


class _Watched:
    """Notes where a stream has gaps, so that they do not pass for a lull."""

    def __init__(self, source: Source) -> None:
        self._source, self._passed, self._recorded = source, [0], [0]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def items(self, wait_s: float) -> Iterator[Item | None]:
        for item in self._source.items(wait_s):
            if isinstance(item, Gap | np.ndarray):
                lost, kept = (item.frames, 0) if isinstance(item, Gap) else (0, len(item))
                self._passed.append(self._passed[-1] + lost + kept)
                self._recorded.append(self._recorded[-1] + kept)
            yield item

    def share_before(self, times_s: NDArray[np.float64]) -> NDArray[np.float64]:
        """Of all the frames recorded."""
        frames = np.interp(times_s * self.instrument.sample_rate_hz, self._passed, self._recorded)
        return np.asarray(frames / self._recorded[-1])


def calibrate_flow(
    recording: Path | None,
    instrument_path: Path,
    out: Path | None,
    beads_per_ml: float,
    focused: bool | None,
    stream_radii: float | None,
) -> tuple[dict[str, Any], str]:
    """The result as data and as text. What is not given of the flow's shape is kept from the instrument."""
    instrument = load_instrument(instrument_path)
    if recording is None or recording.is_dir():
        raise PolarpulseError("--beads-per-ml needs CAPTURES to be one continuous recording of the standard")
    if instrument.flow and focused in (None, instrument.flow.focused):
        focused, stream_radii = instrument.flow.focused, stream_radii or instrument.flow.stream_radii
    if focused is None:
        raise PolarpulseError(f"{instrument_path}: has no [flow] yet; give --focused or --unfocused")
    if out:
        require_own_or_new(instrument_path, out)
    shape = {"focused": focused, "stream_radii": stream_radii, "ml_per_min": 1, "uncertainty": 0}
    trial = instrument.model_copy(update={"flow": validate(Flow, shape, "--stream-radii")})
    with closing(open_lab_recording(recording, trial)) as source:
        flow, beads = measure_flow(source, beads_per_ml)
    if out:
        save_flow(flow, instrument_path, out)
    before = f", where the file had {instrument.flow.ml_per_min:g}" if instrument.flow else ""
    ending = f"Wrote it to {out}. A node takes it when it next starts." if out else "Give --out to keep it."
    return (
        {"flow": flow.model_dump(), "beads": beads, "origin": source.origin, "out": out and str(out)},
        f"{flow.ml_per_min:g} mL/min, give or take {flow.uncertainty:.1%}{before}, from {flow.source}.\n"
        f"{ending}",
    )


def measure_flow(source: Source, beads_per_ml: float) -> tuple[Flow, int]:
    """The source's own flow, scaled so that it would report this concentration; and the beads counted."""
    trial = source.instrument.flow
    assert trial is not None
    if source.segmented:
        raise PolarpulseError(f"{source.name}: cut pulses have no rate; record the standard continuously")
    batches: list[Particles] = []
    watched = _Watched(source)
    statistics, faults = quantify_recording(watched, on_particles=batches.append)
    for name, advice in WARNINGS.items():
        if QcFlag[name.upper()] & faults & _SPOILING:
            advice = "dilute the standard" if name == "merged_pulses" else advice
            raise PolarpulseError(f"{source.name}: {name.replace('_', ' ')}: {advice}")
    total = estimate_abundances(statistics, is_stream=True, merged=False).total
    found = total.concentration_per_ml
    if total.count < FEWEST_BEADS or found is None:
        raise PolarpulseError(
            f"{source.name}: has {total.count} beads, and the flow needs {FEWEST_BEADS}; record for longer"
        )
    pulses = light_of(concatenate(batches), source.instrument, float(statistics.mean("trigger_noise")))
    _require_steady(watched.share_before(pulses.particles.position), source.name)
    # Clipped pulses count too, or only the debris would be left of bright beads.
    debris = debris_share(pulses.heights[pulses.is_single], pulses.noise, trial.focused)
    if debris > _MOST_DEBRIS[trial.focused]:
        raise PolarpulseError(
            f"{source.name}: at least {debris:.0%} of the pulses are unlike the rest, so they are not all "
            "beads of one kind; flush the cell and dilute the standard in filtered water"
            + ", or give --unfocused if beads pass beside the beam"
            * trial.focused
        )
    beads, counting = round(total.count * (1 - debris)), math.log(found.value / found.low) / Z_INTERVAL
    measured = {
        "ml_per_min": float(f"{trial.ml_per_min * found.value * (1 - debris) / beads_per_ml:.4g}"),
        "uncertainty": round(
            math.hypot(counting, STANDARD_UNCERTAINTY, _UNSEEN_DEBRIS[trial.focused] * debris), 3
        ),
        "source": f"{beads:,} beads at {beads_per_ml:,.10g} per mL (origin {source.origin})",
    }
    return validate(Flow, trial.model_dump() | measured, source.name), beads


def _require_steady(places: NDArray[np.float64], name: str) -> None:
    """`places` are the beads' times, from 0 to 1."""
    from scipy.stats import chisquare

    counts, _ = np.histogram(places, _STRETCHES, (0, 1))
    shares, mean = counts / counts.mean(), counts.mean()
    if shares.var(ddof=1) - 1 / mean > _MOST_RATE_SPREAD**2 and chisquare(counts).pvalue < _FALSE_ALARMS:
        raise PolarpulseError(
            f"{name}: the rate is not steady, from {shares.min():.0%} to {shares.max():.0%} of its mean; "
            "flush the cell, stir the standard, and record once the flow has settled"
        )
