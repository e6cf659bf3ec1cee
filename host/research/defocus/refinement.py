"""Sim-to-real refinement of labelled images with MUNIT, checked by their radial intensity profiles."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from edge.contracts.errors import PolarpulseError
from edge.contracts.files import write_atomically
from host.research import figures
from host.research.defocus.dataset import (
    ImageDataset,
    LabelledImage,
    TrainingPlan,
    read_dataset,
    training_images,
    write_dataset,
)
from host.research.defocus.detector import Detector
from host.research.defocus.evaluation import overlaps, score_detector
from host.research.defocus.outlines import sample_spokes
from host.research.defocus.preprocess import compress, expand, mostly_dark, normalise
from host.web import markup

REPORT_FILE = "profiles.html"
RADII = np.linspace(0, 1.6, 33)  # In units of the particle's own.
# Of each kind of image, no more than this is held in memory.
_MAX_PIXELS = 30e6
# Refined images are written with this noise and background, which leave room for the brightest input.
_NOISE_COUNTS, _BACKGROUND_COUNTS = 16, 500


class RefinementResult(TypedDict):
    diameter_px: float
    # Synthetic images against the real ones' profile, and their labels against what the detector finds.
    plain: dict[str, float | None]
    refined: dict[str, float | None]


def refine(
    data: ImageDataset, real: Iterable[NDArray[Any]], out: Path, detector: Detector, steps: int, seed: int
) -> RefinementResult:
    """Write `data` in the style of `real`, and a report. The detector serves only the comparison."""
    if out.exists() and any(out.iterdir()):
        raise PolarpulseError(f"{out}: is not empty; give a new folder, so that no old image mixes in")
    plan = TrainingPlan(steps, width=12, tile_px=48, seed=seed)
    measured = [(pixels, detector(pixels)[:, :3]) for pixels in _sample(real)]
    plain = list(zip(_sample(pixels for pixels, _ in data.images()), data.truth.values(), strict=False))
    domains = [training_images(plain), training_images(measured)]
    if min(min(one.inputs.shape) for domain in domains for one in domain) < plan.tile_px:
        raise PolarpulseError(
            f"{data.folder}: refinement needs images of {plan.tile_px} pixels a side or more"
        )
    diameters = np.concatenate([circles[:, 2] for _, circles in measured])
    if not len(diameters):
        raise PolarpulseError("--like: no particles were found in these images; give some that show them")
    from host.research.defocus.munit import fit_munit

    restyle = fit_munit(domains[0], domains[1], plan)

    def restyled() -> Iterator[tuple[str, LabelledImage]]:
        dark = mostly_dark(pixels for pixels, _ in plain)
        for path, (pixels, circles) in zip(data.truth, data.images(), strict=True):
            signal = expand(restyle(compress(normalise(pixels, dark))))
            yield path.name, (np.rint(_BACKGROUND_COUNTS + _NOISE_COUNTS * signal).astype(np.uint16), circles)

    write_dataset(out, restyled(), data.origin)
    sets = {"plain": plain, "refined": list(read_dataset(out).images(slice(len(plain)))), "real": measured}
    diameter_px = float(np.median(diameters))
    profiles = {name: radial_profile(images, diameter_px) for name, images in sets.items()}

    def compare(name: str) -> dict[str, float | None]:
        gap = float(np.sqrt(np.mean((profiles[name] - profiles["real"]) ** 2)))
        found = score_detector(detector, sets[name]).summary(detector.manifest.least_score)
        of_labels = {key: found[key] for key in ("recall", "position_error_px", "diameter_error_px")}
        return {"profile_difference": gap if np.isfinite(gap) else None, **of_labels}

    result = RefinementResult(diameter_px=diameter_px, plain=compare("plain"), refined=compare("refined"))
    write_atomically(out / REPORT_FILE, _page(sets, profiles, result).encode())
    return result


def radial_profile(images: Iterable[LabelledImage], diameter_px: float) -> NDArray[np.float64]:
    """The median over lone particles of about this diameter, each scaled to its peak. NaN if none is."""
    profiles = []
    for pixels, circles in images:
        lone = (overlaps(circles * [1, 1, 1.3]) == 0) & (np.abs(circles[:, 2] / diameter_px - 1) < 0.15)
        rings = sample_spokes(normalise(pixels), circles[lone], RADII, beyond=np.nan).mean(axis=2)
        profiles += [one / one.max() for one in rings - rings[:, -1:] if one.max() > 0]
    return np.asarray(np.median(profiles, axis=0)) if profiles else np.full(len(RADII), np.nan)


def comparison_rows(result: RefinementResult) -> list[list[Any]]:
    rows = [["images", "profile from real, RMS", "labels found", "position RMS px", "diameter RMS px"]]
    for name, one in (("plain", result["plain"]), ("refined", result["refined"])):
        rows.append([name, *("-" if value is None else f"{value:.3f}" for value in one.values())])
    return rows


def _sample(images: Iterable[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    taken = 0
    for pixels in images:
        yield pixels
        if (taken := taken + pixels.size) >= _MAX_PIXELS:
            return


def _page(
    sets: dict[str, list[LabelledImage]], profiles: dict[str, NDArray[np.float64]], result: RefinementResult
) -> str:
    with figures.drawing(3.0, svg := io.BytesIO()) as figure:
        *pictures, graph = figures.panels(figure, 4, 4)
        for axes, (name, images) in zip(pictures, sets.items(), strict=True):
            inputs = compress(normalise(images[0][0]))
            axes.imshow(inputs[:192, :192], cmap="gray", vmin=-0.8, vmax=0.6)
            axes.set_title(name)
            axes.set_axis_off()
            graph.plot(RADII * result["diameter_px"] / 2, profiles[name], label=name)
        graph.set(xlabel="radius (px)", ylabel="intensity / peak")
        graph.legend()
    header, *rows = comparison_rows(result)
    caption = "The last three columns compare the labels with what the shipped detector finds"
    picture = markup.image(svg.getvalue(), "An image of each kind, and their radial profiles")
    return markup.page("Synthetic images refined by MUNIT", [picture, markup.table(header, rows, caption)])
