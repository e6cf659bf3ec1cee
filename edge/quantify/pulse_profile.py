"""A bounded sample of an interval's pulses, and its widths, heights and channel ratios by label."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.contracts.manifest import INPUT_CODES_PER_UNIT, Manifest
from edge.contracts.particles import UNKNOWN, Particles

Vector = NDArray[np.float64]

# The key of all particles together, which is no class's name or label's number.
ALL_PARTICLES = ""
FEWEST_PULSES = 12
_PULSES_PER_SLICE = 256
_LEAST_SHARE = 1e-3
_FEWEST_FOR_A_PERIOD, _ALIKE = 100, 1.04
# A channel is dark for a while if it is in so many of so many pulses in a row. Noise hides it in dim ones.
_DARK, _IN_A_ROW = 38, 50
# A short end shows a briefer fault, and a long one a slighter.
_END_SHARES, _FEWEST_AT_AN_END = (0.1, 0.3), 100
# A factor on the width. The recordings that a model is trained on differ by less.
UNLIKE_TRAINING = 1.15


class Profile(NamedTuple):
    """Of some pulses, in logarithms."""

    pulses: int
    # The lower quartile of the width, then the median of each channel's share of the area; and their scatter.
    # Overlaps and large particles only ever widen a pulse, so that quartile follows the flow best.
    centre: Vector
    scatter: Vector
    median_width: float
    upper_height: float
    # The interquartile range of the height.
    height_range: float

    def error(self, other_pulses: float = math.inf) -> Vector:
        """Of the centre, or its difference from another's. A quantile's is about 1.3 times a mean's."""
        return 1.3 * self.scatter * math.sqrt(1 / self.pulses + 1 / other_pulses) + 1e-3


class Slice(NamedTuple):
    """The time from one probe to the next."""

    live_frames: int
    particles: int
    sampled: int


class PulseSample:
    """The first pulses of each slice of an interval."""

    def __init__(self) -> None:
        self.slices = [Slice(0, 0, 0)]
        self._times_s: list[Vector] = []
        # A row for each pulse, in logarithms: its height, its width and each channel's share of its area.
        self._features: list[Vector] = []
        self._labels: list[NDArray[np.int16]] = []
        self._profiles: dict[str, Profile] | None = None

    def __len__(self) -> int:
        return sum(each.sampled for each in self.slices)

    def add(self, pulses: Particles, rows: NDArray[np.intp], heights: NDArray[np.float32]) -> None:
        """`heights` are the pulses' in the trigger's signal, in the instrument's unit."""
        _, particles, sampled = self.slices[-1]
        taken = rows[: _PULSES_PER_SLICE - sampled]
        self.slices[-1] = Slice(0, particles + len(rows), sampled + len(taken))
        if len(taken):
            areas = np.abs(pulses.areas[taken].astype(float))
            shares = np.maximum(areas / (areas.sum(axis=1, keepdims=True) + 1e-300), _LEAST_SHARE)
            self._features.append(
                np.log(np.column_stack([np.maximum(heights[taken], 1e-30), pulses.width_s[taken], shares]))
            )
            self._labels.append(pulses.label[taken])
            self._times_s.append(pulses.position[taken])
            self._profiles = None

    def end_slice(self, live_frames: int) -> None:
        self.slices[-1:] = self.slices[-1]._replace(live_frames=live_frames), Slice(0, 0, 0)

    def carried_over(self) -> "PulseSample":
        """What the next interval starts with. In sparse water pulses are gathered until they are enough."""
        if len(self) >= FEWEST_PULSES:
            return PulseSample()
        self.slices = [Slice(*map(sum, zip(*self.slices, strict=True))), Slice(0, 0, 0)]
        return self

    def widths(self) -> tuple[Vector, NDArray[np.int16]]:
        """Their logarithms, and the labels."""
        return np.concatenate([each[:, 1] for each in self._features]), np.concatenate(self._labels)

    def share_periodic(self) -> float:
        """The largest share of the spacings that are alike. Of random arrivals' it is a percent or two."""
        if len(self) < _FEWEST_FOR_A_PERIOD:
            return 0.0
        spacings = np.sort(np.diff(np.concatenate(self._times_s)))
        return float(
            (np.searchsorted(spacings, _ALIKE * spacings) - np.arange(len(spacings))).max() / len(self)
        )

    def share_narrower(self, width_s: float) -> float:
        if not len(self):
            return 0.0
        _, particles, sampled = np.transpose(self.slices)
        weights = np.repeat(particles / np.maximum(sampled, 1), sampled)
        return float(np.average(self.widths()[0] < math.log(width_s), weights=weights))

    def dark_for_a_while(self, least_shares: Vector) -> NDArray[np.bool_]:
        """For each channel, given the logarithm of the share below which it is dark."""
        is_dark = np.concatenate(self._features)[:, 2:] < least_shares
        so_far = is_dark.cumsum(axis=0)
        return np.asarray((so_far[_IN_A_ROW:] - so_far[:-_IN_A_ROW] >= _DARK).any(axis=0))

    def ends(self) -> list[Profile]:
        """Of the first pulses and of the last, which show a fault that went or came in the interval."""
        features = np.concatenate(self._features)
        counts = (count for share in _END_SHARES if (count := int(share * len(self))) >= _FEWEST_AT_AN_END)
        return [_profile(end) for count in counts for end in (features[:count], features[-count:])]

    @property
    def profiles(self) -> dict[str, Profile]:
        """Of all particles if there are two, and by its number of each label that has enough."""
        if self._profiles is None:
            self._profiles = {}
            if len(self) > 1:
                features, labels = np.concatenate(self._features), np.concatenate(self._labels)
                self._profiles[ALL_PARTICLES] = _profile(features)
                for label, count in zip(*np.unique(labels, return_counts=True), strict=True):
                    if count >= FEWEST_PULSES and (label >= 0 or label == UNKNOWN):
                        self._profiles[str(label)] = _profile(features[labels == label])
        return self._profiles


def _profile(features: Vector) -> Profile:
    last = len(features) - 1
    low, median, high = np.sort(features, axis=0)[[round(last * share) for share in (0.25, 0.5, 0.75)]]
    scatter = (high[1:] - low[1:]) / 1.349
    return Profile(
        len(features), np.append(low[1], median[2:]), scatter, median[1], float(high[0]), high[0] - low[0]
    )


def agreed_shift(shifts: Sequence[Vector], errors: Sequence[Vector]) -> Vector:
    """The labels' median shift where that is beyond chance and none falls short of a third of it; else 0."""
    median = np.median(shifts, axis=0)
    is_real = np.abs(median) * math.sqrt(len(shifts)) > 5 * np.median(errors, axis=0)
    is_shared = (np.sign(median) * shifts + errors > np.abs(median) / 3).all(axis=0)
    return np.asarray(median * (is_real & is_shared))


def speed_against_model(profiles: dict[str, Profile], manifest: Manifest) -> float:
    """The flow over that in training, if the labels agree that it is well off. Otherwise 1."""
    encoding, shifts, errors = manifest.encoding, [], []
    for label, regions in enumerate(manifest.rejection.regions):
        # The width is a region's second feature, and its rows are triangular, so two give its centre.
        codes = [
            (by_height * offset / weight - own_offset) / own_weight
            for (offset, weight), (own_offset, by_height, own_weight), *_ in regions
            if weight * own_weight
        ]
        if codes and (now := profiles.get(str(label))):
            scale = encoding.summary_scale[1] / INPUT_CODES_PER_UNIT
            trained = math.log(2) * (encoding.summary_centre[1] + scale * np.array([min(codes), max(codes)]))
            shifts.append(now.median_width - np.clip([now.median_width], *trained))
            errors.append(now.error()[:1])
    shift = agreed_shift(shifts, errors)[0] if shifts else 0
    return math.exp(-shift) if abs(shift) > math.log(UNLIKE_TRAINING) else 1
