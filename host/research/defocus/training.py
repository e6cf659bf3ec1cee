"""From a labelled folder to a detector's bundle."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np

from edge.console import progress
from edge.contracts.errors import PolarpulseError
from host.research.camera.bundles import CameraModel, ImageNetwork, pack_model
from host.research.defocus.detector import DefocusManifest, Detector, Method, aligned_regions
from host.research.defocus.evaluation import LEAST_SCORE, outcome_of
from host.research.defocus.examples import Example, Schedule, examples_of, random_tiles
from host.research.defocus.hough import CHOICES, HoughSettings, hough_circles
from host.research.defocus.labelled import Labelled, LabelledFolder
from host.research.defocus.levels import above_background
from host.research.defocus.scoring import score

Networks = dict[str, tuple[ImageNetwork, Any]]

_LEAST_IMAGES = 10
_MOST_HELD_OUT = 200
_HOUGH_TUNING_IMAGES = 40
_TYPICAL_TILES = 128


def train_detector(data: LabelledFolder, method: Method, schedule: Schedule) -> CameraModel[DefocusManifest]:
    """The last images are held out: some choose the threshold, and the others give the results."""
    if len(data.truth) < _LEAST_IMAGES:
        raise PolarpulseError(
            f"{data.folder}: has {len(data.truth)} images; training needs {_LEAST_IMAGES} or more"
        )
    held = min(len(data.truth) // 10, _MOST_HELD_OUT)
    taught = slice(-2 * held)
    diameters = np.concatenate(list(data.truth.values())[taught])[:, 2]
    if not len(diameters):
        raise PolarpulseError(f"{data.folder}: its truth lists no particles to learn from")
    training = {"images": len(data.truth) - 2 * held, "smallest_px": diameters.min()}
    networks, hough = Networks(), None
    if method == "hough":
        radii_px = max(int(diameters.min() / 2), 1), int(np.ceil(diameters.max() / 2))
        training["images"] = count = min(len(data.truth) - 2 * held, _HOUGH_TUNING_IMAGES)
        with progress("Tuning", None):
            hough = tune_hough(list(data.images(slice(count))), radii_px)
    else:
        with progress("Reading", None):
            examples = examples_of(data.images(taught))
        if min(min(one.inputs.shape) for one in examples) < schedule.tile_px:
            raise PolarpulseError(
                f"{data.folder}: training needs images of {schedule.tile_px} pixels a side or more"
            )
        with progress("Training", schedule.steps) as advance:
            networks = _fit_networks(examples, method, schedule, advance)
        training |= asdict(schedule)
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
    threshold = min(outcome_of(detector, data.images(slice(-2 * held, -held))).best_threshold(), 0.99)
    results = outcome_of(detector, data.images(slice(-held, None))).summary(threshold)
    return pack_model(manifest.model_copy(update={"least_score": threshold, "results": results}), networks)


def tune_hough(images: list[Labelled], radii_px: tuple[int, int]) -> HoughSettings:
    """Search one setting at a time for the best average precision, from both kinds of vote."""
    prepared = [(above_background(pixels), truth) for pixels, truth in images]
    merits: dict[HoughSettings, float] = {}

    def merit(settings: HoughSettings) -> float:
        if settings not in merits:
            found = (
                (hough_circles(levels, settings, LEAST_SCORE["hough"]), truth) for levels, truth in prepared
            )
            merits[settings] = score(found).average_precision()
        return merits[settings]

    def swept(best: HoughSettings) -> HoughSettings:
        for name, values in CHOICES.items():
            at = values.index(getattr(best, name))
            near = (best.model_copy(update={name: value}) for value in values[max(at - 1, 0) : at + 2])
            best = max(best, *near, key=merit)
        return best

    starts = HoughSettings(radii_px=radii_px, votes="edges"), HoughSettings(radii_px=radii_px, votes="ridges")
    best = max(map(swept, starts), key=merit)
    while (better := swept(best)) != best:
        best = better
    return best


def _fit_networks(
    examples: list[Example], method: Method, schedule: Schedule, advance: Callable[[float], None]
) -> Networks:
    from host.research.defocus.fitting import fit_faster_rcnn, fit_retinanet
    from host.research.defocus.networks import bounded

    tiles, labels = random_tiles(
        examples, _TYPICAL_TILES, schedule.tile_px, np.random.default_rng(schedule.seed)
    )
    if method == "retinanet":
        network = bounded(fit_retinanet(examples, schedule, advance))
        return {"model": (ImageNetwork.convert(network, tiles, method), tiles[:, :64, :64])}
    proposer, judge = fit_faster_rcnn(examples, schedule, advance)
    first = ImageNetwork.convert(bounded(proposer), tiles, method)
    # Mirrored circles mostly lie on nothing, as the false proposals do.
    circles = (np.vstack([truth, truth[:, [1, 0, 2]]]) for truth in labels)
    regions = np.concatenate(list(map(aligned_regions, first.run(tiles)[1], circles)))
    second = ImageNetwork.convert(bounded(judge), regions, method)
    return {"model": (first, tiles[:, :64, :64]), "regions": (second, regions)}
