"""What the blank says about each class: its rate over the background's, and which pulses are background."""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.contracts.errors import PolarpulseError
from edge.contracts.manifest import Framing
from edge.contracts.particles import UNCLASSIFIABLE
from host.readers.folder import BLANK, DataFolder, Recording
from host.readers.recordings import open_lab_recording
from host.training.likeness import Scores, likeness, share_among
from host.training.mixtures import PURE_FILE, Overlap, is_declared_pure
from host.training.pulses import PulseSet, Reservoir, scan_folder

# Fewer pulses than this describe neither a background nor what is left of a class without it.
_LEAST_PULSES = 20
# What is left of a class that loses more than this is as likely its odd tail as the class itself.
_MOST_TAKEN = 0.9
_CHANCE_SIGMAS, _CHANCE = 2, 0.001


@dataclass(frozen=True)
class Blank:
    pulses: PulseSet
    found: int
    # None for segmented windows, which do not say how long they took to collect.
    rate_per_s: float | None


def read_blank(data: DataFolder, framing: Framing, rng: np.random.Generator) -> Blank:
    recordings = []
    for path in data.blanks:
        with closing(open_lab_recording(path, data.instrument)) as source:
            recordings.append(Recording(path, 0, source.instrument, source.segmented, source.origin))
    folder = replace(data, classes=(BLANK,), recordings=tuple(recordings))
    reservoir, found = Reservoir(folder, framing.bins, rng), 0

    def take(pulses: PulseSet) -> None:
        nonlocal found
        fit = pulses[~pulses.having(UNCLASSIFIABLE)]
        found += len(fit)
        reservoir.add(fit)

    (live_s,) = scan_folder(folder, framing, take)
    is_timed = live_s > 0 and not any(recording.segmented for recording in recordings)
    return Blank(reservoir.pulses(), found, float(found / live_s) if is_timed else None)


def find_background_pulses(
    data: DataFolder, pulses: PulseSet, rates_per_s: list[float | None], blank: Blank
) -> tuple[NDArray[np.bool_], dict[str, Any]]:
    """Which pulses are background-like, and a report on each class."""
    background, classes = np.zeros(len(pulses), bool), {}
    for label, (name, rate_per_s) in enumerate(zip(data.classes, rates_per_s, strict=True)):
        rows = np.flatnonzero(pulses.label == label)
        over_blank = rate_per_s / blank.rate_per_s if rate_per_s and blank.rate_per_s else None
        is_like_blank = False
        if min(len(rows), len(blank.pulses)) >= _LEAST_PULSES and not is_declared_pure(data, name):
            scores = likeness(pulses[rows], blank.pulses)
            # The blank's rate limits the background, unless a part of the class is plainly just like it.
            most_share = 1 if Overlap(*scores).is_held else 1 / max(over_blank or 1, 1)
            chosen = _background_among(*scores, most_share=most_share)
            # This would leave a few stray pulses to stand for the class.
            is_scarce = np.count_nonzero(~chosen) < _LEAST_PULSES and chosen.mean() <= 0.5
            is_like_blank = bool(chosen.any() and (is_scarce or not _differ(*scores)))
            background[rows] = chosen & (not is_like_blank)
            _require_own_medium(data, name, float(background[rows].mean()), *scores)
        classes[name] = {
            "rate_per_s": rate_per_s,
            "over_blank": over_blank,
            "like_blank": is_like_blank,
        }
    return background, {"pulses": blank.found, "rate_per_s": blank.rate_per_s, "classes": classes}


def _require_own_medium(data: DataFolder, name: str, taken: float, culture: Scores, blank: Scores) -> None:
    """A thin culture is mostly its medium, and so holds every kind of particle that the blank does."""
    share, error = share_among(culture, blank, 0, 0.05)
    is_foreign = bool(share + _CHANCE_SIGMAS * error < taken / 2)
    if taken > _MOST_TAKEN or (taken > 0.5 and is_foreign):
        raise PolarpulseError(
            f"{data.path / name}: {taken:.0%} of its pulses are like the blank's"
            + ", which also holds particles that this folder lacks" * is_foreign
            + f", so the rest may not stand for the class. If {BLANK}/ holds this class, as a natural sample "
            f"may, use filtered medium, or keep the class whole with an empty file named {PURE_FILE} in its "
            "folder. Otherwise record a denser sample"
        )


def _differ(culture: Scores, blank: Scores) -> bool:
    from scipy import stats

    # A thin culture shows only among the pulses least like the blank, where the first test is weak.
    cut = np.quantile(np.r_[culture, blank], 0.03)
    ends = [[np.count_nonzero(one <= cut), np.count_nonzero(one > cut)] for one in (culture, blank)]
    tests = stats.ks_2samp(culture, blank, "greater", "asymp"), stats.fisher_exact(ends, "greater")
    return any(test.pvalue < _CHANCE for test in tests)


def _background_among(culture: Scores, blank: Scores, *, most_share: float) -> NDArray[np.bool_]:
    """The culture's pulses that are more likely background than not.

    Pulses are ranked by their likeness to the blank. The blank's own ranks then tell how many of the
    culture's above any cut are background, and the cut goes where those most outnumber the others. Since
    only ranks count, the scores need not be calibrated.
    """
    cuts = np.unique(blank)
    culture_above, blank_above = (
        1 - np.searchsorted(np.sort(scores), cuts) / len(scores) for scores in (culture, blank)
    )
    # The culture holds no more background than its pulses among the blank's more typical half allow.
    typical = np.flatnonzero(blank_above >= 0.5)[-1]
    share = min(most_share, culture_above[typical] / blank_above[typical])
    gain = 2 * share * blank_above - culture_above
    best = int(gain.argmax())
    variance = 4 * share**2 * blank_above[best] / len(blank) + culture_above[best] / len(culture)
    return np.asarray((culture >= cuts[best]) & (gain[best] > _CHANCE_SIGMAS * variance**0.5))
