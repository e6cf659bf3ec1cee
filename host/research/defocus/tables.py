"""A row for each particle of an image or a sequence."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from edge.console import progress
from edge.contracts.documents import read_json
from edge.contracts.errors import PolarpulseError
from host.research.camera.images import image_paths, read_frames
from host.research.defocus.depth import DepthCalibration, Side
from host.research.defocus.detector import Detector
from host.research.defocus.labelled import CIRCLE_COLUMNS


def particle_tables(
    images: Path, detector: Detector, calibration_file: Path | None = None, side: Side | None = None
) -> Iterator[pa.Table]:
    """A table for each frame of a file or folder, even if it is empty."""
    calibration = branch = None
    if calibration_file:
        calibration = read_json(DepthCalibration, calibration_file)
        branch = calibration.branch(side, detector, calibration_file)
    elif side:
        raise PolarpulseError("--side: says nothing without --calibration; give both or neither")
    paths, frame = image_paths(images), 0
    with progress("Detecting", len(paths)) as advance:
        for path in paths:
            for pixels in read_frames(path):
                found = detector(pixels)
                columns = dict(zip((*CIRCLE_COLUMNS, "score"), found.round(3).T, strict=True))
                if calibration and branch:
                    if pixels.shape != calibration.image_px:
                        raise PolarpulseError(
                            f"{path}: has {pixels.shape} rows and columns, but {calibration_file} is for "
                            f"{calibration.image_px}; calibrate with the same part of the sensor"
                        )
                    depths_um = branch.depths_um(found, calibration.image_px)
                    columns["z_um"] = pa.array(depths_um.round(3), from_pandas=True)
                labels = {
                    "frame": np.full(len(found), frame),
                    "file": pa.repeat(path.name, len(found)),
                    "model_id": pa.repeat(detector.model.bundle.model_id, len(found)),
                    "model_origin": pa.repeat(detector.manifest.origin, len(found)),
                }
                yield pa.table(columns | labels)
                frame += 1
            advance(1)
