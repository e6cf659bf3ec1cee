"""What `host train` may try on a DATA folder: framings, resolutions and networks."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from edge.contracts.errors import PolarpulseError
from edge.contracts.manifest import MAX_BINS, Framing
from host.readers.folder import DataFolder
from host.training.dataset import Dataset

AUTO, KERNELS = "auto", "kernels"
# Names of builders in `networks`, with the bins that each was designed for if it is particular.
ARCHITECTURES: dict[str, int | None] = {"compact": None, "wide": None, "lenet": 32} | dict.fromkeys(
    ("alexnet", "vgg", "inception", "resnet"), 64
)
# Assumed: a Pi 4's core peaks at about 12e9 int8 MACs a second, of which small layers get a third.
PI_MACS_PER_S = 4e9
_SHARE_OF_CORE = 0.5
# An instrument is worked until pulses fill this much of its time. Beyond that too many overlap.
_OCCUPANCY = 0.1
_FASTEST_LIVE_HZ = 1e7
# Finer bins are tried if there are this many times as many.
_FINER, _LEAST_BINS = 1.5, 16


class Candidate(NamedTuple):
    architecture: str
    framing: Framing

    @property
    def framing_name(self) -> str:
        if not self.framing.windows_are_whole:
            return "around the pulse" if self.framing.window_widths else "fixed length"
        return "whole window, fixed baseline" if self.framing.baseline else "whole window"


def bins_of(architecture: str) -> int | None:
    if architecture not in (names := (AUTO, KERNELS, *ARCHITECTURES)):
        raise PolarpulseError(f"no architecture is called '{architecture}'; use {', '.join(names)}")
    return ARCHITECTURES.get(architecture)


def highest_rate_per_s(folder: DataFolder) -> float | None:
    """None for an instrument that no live node can have: one with no trigger, or a fast oscilloscope."""
    width_s, rate_hz = folder.instrument.trigger.pulse_width_s, folder.instrument.sample_rate_hz
    return _OCCUPANCY / width_s if width_s and rate_hz <= _FASTEST_LIVE_HZ else None


def most_macs(folder: DataFolder) -> float:
    rate_per_s = highest_rate_per_s(folder)
    return _SHARE_OF_CORE * PI_MACS_PER_S / rate_per_s if rate_per_s else math.inf


def why_no_kernels(dataset: Dataset) -> str | None:
    """They read the finest texture, and so would tell recordings apart by how they were made."""
    if dataset.has_background:
        return "a site's background needs more pulses than they can learn from"
    folder = dataset.folder
    if len({each.instrument.sample_rate_hz for each in folder.recordings}) > 1:
        return "they could learn the recordings' sample rates instead of the classes"
    if folder.is_mixed:
        return "they could learn which recordings are segmented instead of the classes"
    return None


def kernel_candidates(dataset: Dataset, framing: Framing) -> list[Candidate]:
    """At the usual resolution, and at a bin a sample or the finest that a Pi has time for."""
    from host.training.kernels import kernel_macs
    from host.training.networks import Dimensions

    finest = min(round(_samples_in_frame(dataset, framing)), MAX_BINS)
    size = Dimensions.of(dataset, finest)
    while finest > framing.bins and kernel_macs(replace(size, bins=finest)) > most_macs(dataset.folder):
        finest -= 1
    resolutions = [framing.bins, finest] if finest >= _FINER * framing.bins else [max(finest, _LEAST_BINS)]
    return [Candidate(KERNELS, framing.model_copy(update={"bins": bins})) for bins in resolutions]


def _samples_in_frame(dataset: Dataset, framing: Framing) -> float:
    width_s = 2 ** float(np.quantile(dataset.split.train.summary[:, 1], 0.9))
    length_s = framing.window_s + framing.window_widths * width_s
    longest_s = framing.window_range_s[1] if framing.window_range_s else math.inf
    return min(length_s, longest_s) * dataset.folder.recordings[0].instrument.sample_rate_hz
