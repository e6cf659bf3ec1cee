"""Calibrations written by hand."""

import numpy as np

from edge.acquire.effective_instrument import amend


def table(channels, correction, **changes):
    count = len(channels)
    arm = {"channels": list(channels), "dark": [0] * count, "matrix": [[1, 0, 0, 0]] * count}
    arm |= {"correction": np.asarray(correction).tolist(), "condition": 1, "residual": 0}
    return {"unit": "V", "arms": [arm | changes]}


def with_correction(instrument, correction, **changes):
    return amend(instrument, "test", calibration=table(instrument.channels, correction, **changes))
