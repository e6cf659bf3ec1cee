"""The measured stack of 88 fixed particles, for tests and benchmarks."""

from pathlib import Path

import numpy as np

from host.research.defocus.depth import calibrate_depth, stack_images
from host.research.defocus.evaluation import match, score_detections

# The authors give no diameters. Matching is by centre alone, and with this one it allows 3 px.
_NOMINAL_DIAMETER_PX = 20.0


class MeasuredStack:
    def __init__(self, real_data):
        folder = Path(real_data) / "defocus"
        self.frames = list(stack_images(folder / "z_truth.csv"))
        centres = np.loadtxt(folder / "xy_calib_050.csv", delimiter=",", skiprows=1)[:, 1:]
        self.truth = np.column_stack([centres, np.full(len(centres), _NOMINAL_DIAMETER_PX)])

    def result(self, detections):
        """The authors left out particles near the border, so detections there count neither way."""
        low, high = self.truth[:, :2].min(axis=0) - 3, self.truth[:, :2].max(axis=0) + 3
        inside = (found[((found[:, :2] > low) & (found[:, :2] < high)).all(axis=1)] for found in detections)
        return score_detections((_nominal(found), self.truth) for found in inside)

    def depth_errors_um(self, detector):
        """Calibrate on every other frame, and measure the listed particles in the frames between."""
        calibration, _ = calibrate_depth(self.frames[::2], detector, Path("stack"))
        focus_um, errors = calibration.sides["above"].z_um[0], []
        for z_um, pixels in self.frames[1::2]:
            found = detector(pixels)
            matched = match(_nominal(found), self.truth)
            branch = calibration.sides["above" if z_um > focus_um else "below"]
            errors.append(branch.depths_um(found[matched[matched >= 0]], pixels.shape) - z_um)
        return errors


def _nominal(found):
    return found * [1, 1, 0, 1] + [0, 0, _NOMINAL_DIAMETER_PX, 0]
