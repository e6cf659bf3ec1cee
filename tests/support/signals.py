"""Streams with pulses placed by hand, and running them through the front end."""

import numpy as np

from edge.contracts.instrument import Instrument
from edge.pulses.scan import InMemory, scan

FIELDS = ("centre_s", "width_s", "heights", "areas", "flags", "shape", "summary")


def rig(width=48, channels=1, rate_hz=100_000, clip_counts=None, on=None, **trigger):
    """An instrument whose pulses are `width` samples from foot to foot."""
    return Instrument(
        name="rig",
        sample_rate_hz=rate_hz,
        channels=[f"c{index}" for index in range(channels)],
        clip_counts=clip_counts,
        trigger={"pulse_width_s": width / rate_hz, "channels": on, **trigger},
    )


def gaussians(frames, centres, heights, widths):
    """A one-channel column of pulses, each `width` samples (six sigmas) wide."""
    signal = np.zeros(frames)
    for centre, height, width in np.broadcast(centres, heights, widths):
        at = np.arange(max(0, int(centre - 1.5 * width)), min(frames, int(centre + 1.5 * width)))
        signal[at] += height * np.exp(-0.5 * ((at - centre) * 6 / width) ** 2)
    return signal[:, None]


def noise(frames, channels=1, sigma=1.0, seed=0):
    return np.random.default_rng(seed).normal(0, sigma, (frames, channels))


class Found:
    """Every pulse that a scan finds in these items, as columns."""

    def __init__(self, instrument, *items, framing=None, segmented=False):
        content = (each for item in items for each in (item if hasattr(item, "__next__") else [item]))
        scanning = scan(InMemory(instrument, "test", content, segmented), framing=framing)
        self.front_end = scanning.front_end
        vars(self).update(scanning.pulses()._asdict())
        self.frames = self.centre_s * instrument.sample_rate_hz

    def __len__(self):
        return len(self.flags)

    def near(self, frames, tolerance):
        """How many were found within `tolerance` of each of these frames."""
        frames = np.asarray(frames)
        return np.searchsorted(self.frames, frames + tolerance) - np.searchsorted(
            self.frames, frames - tolerance
        )


def seawater_counts(pulses, seed=0):
    """What the seawater instrument would read with a pulse every 20 ms, each of another polarisation."""
    rng, frames = np.random.default_rng(seed), 4000 * pulses
    heights = rng.uniform(30, 400, (4, pulses))
    light = np.hstack([gaussians(frames, 2000 + 4000 * np.arange(pulses), each, 400) for each in heights])
    return np.rint(200 + light + noise(frames, 4, 4, seed)).astype(np.int16)
