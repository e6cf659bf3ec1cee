"""Instruments to acquire with, and collecting what a source delivers."""

from contextlib import closing

import numpy as np

from edge.contracts.instrument import Instrument

RIG = Instrument(name="rig", sample_rate_hz=1000, channels=("a", "b", "c"))


def rig(channels=4, width_s=0.004):
    names = [f"c{index}" for index in range(channels)]
    return Instrument(name="rig", sample_rate_hz=200_000, channels=names, trigger={"pulse_width_s": width_s})


def collect(source):
    with closing(source):
        return [item.copy() if isinstance(item, np.ndarray) else item for item in source.items(30)]


def samples_of(items):
    return np.concatenate([item for item in items if isinstance(item, np.ndarray)])
