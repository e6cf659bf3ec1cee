"""Which of a folder's pulses are fit to learn from."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from edge.contracts.errors import PolarpulseError
from edge.contracts.manifest import Framing
from edge.contracts.particles import UNCLASSIFIABLE, Flag
from host.readers.folder import DataFolder
from host.training.blanks import read_blank, sift
from host.training.pulses import PulseSet, Reservoir, scan_folder

# Enough to leave a few for validation and for the test.
LEAST_PULSES = 20
# A class with fewer isolated pulses gains more from its coincident ones than their blur costs it.
ENOUGH_ISOLATED = 100


@dataclass(frozen=True)
class Selection:
    pulses: PulseSet
    # Per class: how many pulses were `found`, how many `used`, and why the others were not.
    counts: dict[str, dict[str, int]]
    # The coincident pulses that were left out.
    overlapping: PulseSet
    # Each class beside `blank/`, if DATA has one.
    blank: dict[str, Any] | None


def select_pulses(data: DataFolder, framing: Framing, rng: np.random.Generator) -> Selection:
    reservoir = Reservoir(data, framing.bins, rng)
    tally = np.zeros((len(data.classes), 4), int)

    def take(pulses: PulseSet) -> None:
        too_long, unfit = pulses.having(Flag.TOO_LONG), pulses.having(UNCLASSIFIABLE)
        reasons = (too_long, unfit & ~too_long, pulses.having(Flag.COINCIDENT) & ~unfit)
        tally[pulses.label[0]] += [len(pulses), *map(np.count_nonzero, reasons)]
        reservoir.add(pulses[~unfit])

    live_s = scan_folder(data, framing, take)
    pulses, blank = reservoir.pulses(), None
    is_background = np.zeros(len(pulses), bool)
    if data.blanks:
        fit = (tally[:, 0] - tally[:, 1] - tally[:, 2]).tolist()
        rates_per_s = [None if data.segmented or not s else n / s for n, s in zip(fit, live_s, strict=True)]
        is_background, blank = sift(data, pulses, rates_per_s, read_blank(data, framing, rng))
    background, pulses = pulses[is_background], pulses[~is_background]
    overlapping = pulses.having(Flag.COINCIDENT)
    has_enough = np.bincount(pulses.label[~overlapping], minlength=len(data.classes)) >= ENOUGH_ISOLATED
    spared = overlapping & has_enough[pulses.label]
    pulses, spare = pulses[~spared], pulses[spared]

    counts = {}
    for label, name in enumerate(data.classes):
        found, too_long, gap, coincident = map(int, tally[label])
        used = int(np.count_nonzero(pulses.label == label))
        if used < LEAST_PULSES:
            check = "" if data.segmented else ", or check the instrument's [trigger] with `host detect`"
            raise PolarpulseError(
                f"{data.path / name}: too few pulses: {used} usable of {found} found, and a class needs "
                f"{LEAST_PULSES}; record more{check}"
            )
        debris = background[background.label == label]
        coincident -= int(debris.having(Flag.COINCIDENT).sum())
        left_out = {"too_long": too_long, "gap": gap, "coincident": coincident if has_enough[label] else 0}
        left_out |= {"background": len(debris)}
        surplus = found - used - sum(left_out.values())
        counts[name] = {"found": found, "used": used, **left_out, "surplus": surplus}
    return Selection(pulses, counts, spare, blank)
