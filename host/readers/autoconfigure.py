"""A first instrument file for a recording: a search for the trigger's polarity, channels and pulse width."""

import math
from copy import deepcopy
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from edge.acquire.effective_instrument import amend
from edge.acquire.source import Block, Gap, Windows
from edge.contracts.instrument import MAX_PULSE_SAMPLES, MIN_PULSE_SAMPLES, Instrument
from edge.contracts.particles import UNCLASSIFIABLE
from edge.pulses.front_end import Pulses
from edge.pulses.scan import InMemory, scan
from host.readers.recordings import ResolvedRecording

# The length of an excerpt, summed over its channels.
MAX_VALUES = 16_000_000
# `width_s` is area over height, which for a Gaussian is this fraction of its length from foot to foot.
_WIDTH_FRACTION = 0.42
# The trigger measures pulses from a third to four times its setting, so trials may be this far apart.
_TRIAL_RATIO = 3
_MIN_WIDTHS = 8
_POLARITIES: tuple[Literal["positive", "negative"], ...] = ("positive", "negative")


class Excerpt:
    """The start of a recording, in memory."""

    def __init__(self, recording: ResolvedRecording) -> None:
        self.name, self.origin, self.segmented = recording.name, recording.origin, recording.segmented
        self.items: list[Block | Gap | Windows] = []
        self._blocks: list[Block] = []
        self.frames = 0
        for item in map(deepcopy, recording.read()):
            self.items.append(item)
            if not isinstance(item, Gap):
                self._blocks.append(item.samples if isinstance(item, Windows) else item)
                self.frames += len(self._blocks[-1])
            if self.frames * len(recording.names) >= MAX_VALUES:
                break

    def channel(self, index: int) -> NDArray[np.float32]:
        with np.errstate(over="ignore"):
            return np.concatenate([block[:, index].astype(np.float32) for block in self._blocks])

    def find(self, instrument: Instrument) -> Pulses:
        return scan(InMemory(instrument, self.name, self.items, self.segmented)).pulses()


def _is_usable(pulses: Pulses) -> NDArray[np.bool_]:
    return np.asarray((pulses.flags & int(UNCLASSIFIABLE) == 0) & (pulses.width_s > 0))


def bare_instrument(resolved: ResolvedRecording, rate_hz: float) -> Instrument:
    """What the file itself says. Its scale is left out, as each file brings its own."""
    name = resolved.options.path.stem.encode(errors="replace").decode()[:100]
    bare = Instrument(name=name, sample_rate_hz=rate_hz, channels=tuple(resolved.names))
    return amend(bare, name, unit=resolved.scale.unit) if resolved.scale.unit else bare


def measure_trigger(excerpt: Excerpt, bare: Instrument) -> Instrument | None:
    """The instrument with a trigger that suits the excerpt's pulses, or None if it has none."""
    # The clearest channel goes first and alone, since channels of opposite sign would cancel.
    excursions = np.array([_excursions(excerpt.channel(k)) for k in range(len(bare.channels))])
    clearest = int(excursions.max(axis=1).argmax())
    channels = [bare.channels[clearest]]

    def trial(samples: float | None, polarity: str, channels: list[str]) -> Instrument:
        trigger: dict[str, Any] = {"polarity": polarity}
        if samples is not None:
            samples = min(max(samples, 1.03 * MIN_PULSE_SAMPLES), 0.97 * MAX_PULSE_SAMPLES)
            trigger["pulse_width_s"] = float(f"{samples / bare.sample_rate_hz:.3g}")
        if len(channels) < len(bare.channels):
            trigger["channels"] = channels
        return amend(bare, excerpt.name, trigger=trigger)

    if excerpt.segmented:
        best = trial(None, _POLARITIES[int(excursions[clearest].argmax())], channels)
    else:
        longest = min(MAX_PULSE_SAMPLES, excerpt.frames / _MIN_WIDTHS)
        steps = math.floor(math.log(max(longest / MIN_PULSE_SAMPLES, 1), _TRIAL_RATIO)) + 1
        widths = MIN_PULSE_SAMPLES * _TRIAL_RATIO ** np.arange(steps)
        trials = [trial(float(width), polarity, channels) for width in widths for polarity in _POLARITIES]
        best = max(trials, key=lambda each: _trial_score(excerpt.find(each), each, clearest))
    for _ in range(3):
        found = excerpt.find(best)
        if not (usable := _is_usable(found)).any():
            return None
        areas = np.median(found.areas[usable], axis=0)
        side = _POLARITIES.index(best.trigger.polarity)
        is_alike = (areas * areas[clearest] > 0) & (excursions[:, side] > 0.8 * excursions[:, 1 - side])
        alike = [name for name, agrees in zip(bare.channels, is_alike, strict=True) if agrees]
        samples = float(np.median(found.width_s[usable])) / _WIDTH_FRACTION * bare.sample_rate_hz
        best = trial(samples, best.trigger.polarity, alike or channels)
    return best


def _excursions(values: NDArray[np.float32]) -> tuple[float, float]:
    """The signal's range above and below its median, ignoring spikes, in mean sample-to-sample steps."""
    with np.errstate(all="ignore"):
        low, middle, high = np.quantile(values, [1e-4, 0.5, 1 - 1e-4]).tolist()
        roughness = float(np.abs(np.diff(values)).mean()) if len(values) > 1 else 0
    return ((high - middle) / roughness, (middle - low) / roughness) if roughness > 0 else (0, 0)


def _trial_score(found: Pulses, instrument: Instrument, channel: int) -> float:
    """Many pulses, far above the threshold, and about as wide as the trigger expected."""
    ratios = found.width_s / _WIDTH_FRACTION / (instrument.trigger.pulse_width_s or 1)
    has_expected_width = (ratios > 1 / _TRIAL_RATIO) & (ratios < _TRIAL_RATIO)
    fitting = _is_usable(found) & has_expected_width & (found.thresholds > 0)
    margins = np.abs(found.heights[fitting, channel]) / found.thresholds[fitting]
    return float((np.log(np.maximum(margins, 1)) ** 2).sum())


def instrument_toml(instrument: Instrument) -> str:
    import tomlkit

    document = tomlkit.document()
    for key in ("name", "sample_rate_hz", "channels"):
        document[key] = instrument.model_dump(mode="json")[key]
    if instrument.unit != "count":
        document["unit"] = instrument.unit
        document.add(tomlkit.comment("For files of counts, and for a node's pipe, add units_per_count."))
    trigger = tomlkit.table()
    trigger.update(instrument.trigger.model_dump(mode="json", exclude_unset=True))
    trigger["pulse_width_s"].comment("the median pulse, foot to foot")
    document["trigger"] = trigger
    return tomlkit.dumps(document)
