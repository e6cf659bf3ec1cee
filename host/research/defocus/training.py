"""From labelled images to a detector's bundle: a trained network, or a Hough transform that is tuned."""

from dataclasses import asdict
from functools import cache
from typing import Any

import numpy as np

from edge.console import progress
from edge.contracts.errors import PolarpulseError
from host.research.camera.bundles import CameraModel, ImageNetwork, pack_model
from host.research.defocus.dataset import (
    ImageDataset,
    LabelledImage,
    TrainingImage,
    TrainingPlan,
    random_tiles,
    training_images,
)
from host.research.defocus.detector import DefocusManifest, Detector, DetectorKind, roi_align
from host.research.defocus.evaluation import CURVE_FLOOR, score_detections, score_detector
from host.research.defocus.hough import SEARCH_GRID, HoughSettings, hough_circles
from host.research.defocus.preprocess import normalise

Networks = dict[str, tuple[ImageNetwork, Any]]

_MIN_IMAGES = 10
_MAX_HELD_OUT = 200
_HOUGH_TUNING_IMAGES = 40
_TYPICAL_TILES = 128


def train_detector(
    data: ImageDataset, method: DetectorKind, plan: TrainingPlan
) -> CameraModel[DefocusManifest]:
    """The last images are held out: some choose the threshold, and the others give the results."""
    if len(data.truth) < _MIN_IMAGES:
        raise PolarpulseError(
            f"{data.folder}: has {len(data.truth)} images; training needs {_MIN_IMAGES} or more"
        )
    held_out = min(len(data.truth) // 10, _MAX_HELD_OUT)
    train = slice(-2 * held_out)
    diameters = np.concatenate(list(data.truth.values())[train])[:, 2]
    if not len(diameters):
        raise PolarpulseError(f"{data.folder}: its truth lists no particles to learn from")
    training = {"images": len(data.truth) - 2 * held_out, "smallest_px": diameters.min()}
    networks, hough = Networks(), None
    if method == "hough":
        radii_px = max(int(diameters.min() / 2), 1), int(np.ceil(diameters.max() / 2))
        training["images"] = count = min(len(data.truth) - 2 * held_out, _HOUGH_TUNING_IMAGES)
        with progress("Tuning", None):
            hough = tune_hough(list(data.images(slice(count))), radii_px)
    else:
        with progress("Reading", None):
            images = training_images(data.images(train))
        if min(min(one.inputs.shape) for one in images) < plan.tile_px:
            raise PolarpulseError(
                f"{data.folder}: training needs images of {plan.tile_px} pixels a side or more"
            )
        networks = _fit_networks(images, method, plan)
        training |= asdict(plan)
    manifest = DefocusManifest(
        name=method,
        origin=data.origin,
        method=method,
        least_score=0.5,
        largest_px=diameters.max(),
        hough=hough,
        training=training,
    )
    detector = Detector(pack_model(manifest, networks))
    threshold = min(
        score_detector(detector, data.images(slice(-2 * held_out, -held_out))).best_threshold(), 0.99
    )
    results = score_detector(detector, data.images(slice(-held_out, None))).summary(threshold)
    return pack_model(manifest.model_copy(update={"least_score": threshold, "results": results}), networks)


def tune_hough(images: list[LabelledImage], radii_px: tuple[int, int]) -> HoughSettings:
    """Coordinate search for the best average precision, from both kinds of vote."""
    prepared = [(normalise(pixels), truth) for pixels, truth in images]

    @cache
    def average_precision(settings: HoughSettings) -> float:
        found = ((hough_circles(signal, settings, CURVE_FLOOR["hough"]), truth) for signal, truth in prepared)
        return score_detections(found).average_precision()

    def sweep(best: HoughSettings) -> HoughSettings:
        for name, values in SEARCH_GRID.items():
            at = values.index(getattr(best, name))
            near = (best.model_copy(update={name: value}) for value in values[max(at - 1, 0) : at + 2])
            best = max(best, *near, key=average_precision)
        return best

    starts = HoughSettings(radii_px=radii_px, votes="edges"), HoughSettings(radii_px=radii_px, votes="ridges")
    best = max(map(sweep, starts), key=average_precision)
    while (better := sweep(best)) != best:
        best = better
    return best


def _fit_networks(images: list[TrainingImage], method: DetectorKind, plan: TrainingPlan) -> Networks:
    from host.research.defocus.networks import bounded, fit_faster_rcnn, fit_retinanet

    rng = np.random.default_rng(plan.seed)
    tiles, labels = random_tiles(images, _TYPICAL_TILES, plan.tile_px, rng)
    if method == "retinanet":
        network = bounded(fit_retinanet(images, plan))
        return {"model": (ImageNetwork.convert(network, tiles, method), tiles[:, :64, :64])}
    proposer, head = fit_faster_rcnn(images, plan)
    first = ImageNetwork.convert(bounded(proposer), tiles, method)
    # Mirrored circles mostly lie on nothing, as the false proposals do.
    circles = (np.vstack([truth, truth[:, [1, 0, 2]]]) for truth in labels)
    regions = np.concatenate(list(map(roi_align, first.run(tiles)[1], circles)))
    second = ImageNetwork.convert(bounded(head), regions, method)
    return {"model": (first, tiles[:, :64, :64]), "regions": (second, regions)}
