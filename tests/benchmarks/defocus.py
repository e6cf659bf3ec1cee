"""The defocus detectors: python -m tests.benchmarks.defocus [hough] [measured] [refinement] [--figures DIR]

The last two need POLARPULSE_REAL_DATA.
"""

import argparse
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

from edge.console import format_table
from host.research.camera.bundles import pack_model
from host.research.defocus.dataset import TrainingPlan, read_dataset
from host.research.defocus.detector import DefocusManifest, Detector, load_detector
from host.research.defocus.evaluation import (
    CURVE_FLOOR,
    at_equal_precision,
    evaluation_page,
    match,
    score_detections,
    summary_rows,
)
from host.research.defocus.preprocess import normalise
from host.research.defocus.refinement import REPORT_FILE, comparison_rows, refine
from host.research.defocus.training import train_detector, tune_hough
from hw_sim.images.defocus import scattered, stack, write_frames
from tests.host.research.defocus.measured import MeasuredStack

DIAMETERS_PX, ALIKE_PX = (12, 40), (14, 24)
SHORT = TrainingPlan(1500, width=16, tile_px=96)


def many_rigs(shape):
    """Every image has optics, noise and light of its own."""
    return lambda frames, seed, size: scattered(frames, seed, size, DIAMETERS_PX, shape)


def one_rig(shape):
    """The simulated stack from 14 px up: clean, crowded and always alike, which suits a tuned transform."""
    return lambda frames, seed, size: list(stack(frames * 4 // 3, seed, size, shape, size**2 // 1500))[
        -frames:
    ]


def alike_rings(frames, seed, size):
    """Crowded and of nearly one size, which leaves a transform few radii to try or to confuse."""
    return scattered(frames, seed, size, ALIKE_PX, "rings", size**2 // 1200)


def whole_particles(detector, frames):
    """A circle that the frame cuts cannot get all its votes, so such circles count neither way."""

    def scored(frame):
        found, truth = detector(frame.pixels, CURVE_FLOOR[detector.manifest.method]), frame.circles
        counted, whole = (
            (np.minimum(one[:, :2], len(frame.pixels) - 1 - one[:, :2]) > one[:, 2:3] / 2).all(axis=1)
            for one in (found, truth)
        )
        matched = match(found, truth)
        counted[matched[matched >= 0]] = whole[matched >= 0]
        return found[counted], truth[whole]

    return score_detections(map(scored, frames))


def show(title, results, origin, figures):
    print(f"\n{title}, {len(next(iter(results.values())).overlap)} particles")
    for precision in (0.9, 0.95, 0.99):
        print(format_table(summary_rows(at_equal_precision(results, precision))))
    print("At 95% precision, by overlap: share missed and diameter RMS px")
    for name, summary in at_equal_precision(results, 0.95).items():
        cells = (
            f"{one['overlap']:.2f}: {one['miss_rate']:.1%} {one['diameter_error_px'] or np.nan:.2f}"
            for one in summary["by_overlap"]
        )
        print(name, *cells, sep=" | ", flush=True)
    if figures:
        (figures / f"{title}.html").write_text(evaluation_page(results, 0.95, origin), encoding="utf-8")


def against_hough(figures):
    """The Hough transform is tuned for each scene and told the diameters. The shipped detector is neither."""
    for title, scene, tuning_frames, (smallest_px, largest_px) in [
        ("Rings of many rigs", many_rigs("rings"), 24, DIAMETERS_PX),
        ("Discs of many rigs", many_rigs("discs"), 24, DIAMETERS_PX),
        ("Rings of one rig", one_rig("rings"), 9, DIAMETERS_PX),
        ("Discs of one rig", one_rig("discs"), 9, DIAMETERS_PX),
        ("Crowded rings of nearly one size", alike_rings, 16, ALIKE_PX),
    ]:
        tuning = [(one.pixels, one.circles) for one in scene(tuning_frames, 11, 256)]
        settings = tune_hough(tuning, (smallest_px // 2, largest_px // 2))
        manifest = DefocusManifest(
            name="hough",
            origin="simulated",
            method="hough",
            least_score=0.5,
            largest_px=largest_px,
            hough=settings,
        )
        detectors = {"shipped": load_detector(), "hough": Detector(pack_model(manifest, {}))}
        frames = [one for seed in range(12, 17) for one in scene(6, seed, 512)]
        results = {name: whole_particles(detector, frames) for name, detector in detectors.items()}
        show(title, results, "simulated", figures)
        print(f"Hough: {settings}")
        show_speeds([(one, results[name].best_threshold()) for name, one in detectors.items()], frames[::2])


def show_speeds(contenders, frames):
    cpu_s = np.zeros((2, 2))
    for frame in frames:
        for at, (detector, threshold) in enumerate(contenders):
            start = time.process_time()
            detector(frame.pixels, threshold)
            middle = time.process_time()
            detector.candidates(normalise(frame.pixels), threshold)
            cpu_s[at] += middle - start, time.process_time() - middle
    for title, (ours, theirs) in zip(("with", "without"), 1e3 * cpu_s.T / len(frames), strict=True):
        print(
            f"CPU ms an image, {title} the fit: {ours:.1f} against {theirs:.1f}, {theirs / ours:.1f} times",
            flush=True,
        )


def on_measured(_figures):
    measured, detector = MeasuredStack(os.environ["POLARPULSE_REAL_DATA"]), load_detector()
    result = measured.result([detector(pixels) for _, pixels in measured.frames])
    summary, found = result.summary(1e-9), (result.found_at > 0).reshape(len(measured.frames), -1)
    print(f"\nMeasured: recall {summary['recall']:.1%}, worst frame {found.mean(axis=1).min():.1%}, ", end="")
    print(f"precision {summary['precision']:.1%}, centres {summary['position_error_px']:.2f} px RMS")
    errors = np.concatenate(measured.depth_errors_um(detector))
    print(f"Depth on frames left out: {np.sqrt(np.nanmean(errors**2)):.2f} um RMS, ", end="")
    print(
        f"median {np.nanmedian(np.abs(errors)):.2f} um; {np.isnan(errors).sum()} of {len(errors)} have none"
    )


def refinement_gain(figures):
    """Small networks, trained briefly and alike on plain and refined images. MUNIT sees no frame scored."""
    measured = MeasuredStack(os.environ["POLARPULSE_REAL_DATA"])
    real, unseen = ([pixels for _, pixels in measured.frames[start::2]] for start in (0, 1))
    frames, on_real, on_simulated = list(many_rigs("discs")(15, 12, 512)), {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        plain, refined = Path(scratch, "plain"), Path(scratch, "refined")
        write_frames(plain, scattered(300, 21, 256, (3, 40), "discs"))
        result = refine(read_dataset(plain), real, refined, load_detector(), steps=1000, seed=0)
        print(format_table(comparison_rows(result)), flush=True)
        if figures:
            shutil.copy(refined / REPORT_FILE, figures)
        for method in ("retinanet", "faster-rcnn"):
            for folder in (plain, refined):
                detector = Detector(train_detector(read_dataset(folder), method, SHORT))
                name = f"{method}, {folder.name}"
                on_real[name] = measured.result([detector(one, CURVE_FLOOR[method]) for one in unseen])
                on_simulated[name] = whole_particles(detector, frames)
    # The measured particles have no known diameters, so only the first columns mean anything.
    print("\nMeasured, by centre alone")
    print(format_table([row[:4] + row[5:6] for row in summary_rows(at_equal_precision(on_real, 0.95))]))
    show("Simulated discs, short training", on_simulated, "simulated", figures)


def main():
    parts = {"hough": against_hough, "measured": on_measured, "refinement": refinement_gain}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--figures", type=Path, metavar="DIR", help="Also draw the curves, as web pages.")
    arguments = parser.parse_args()
    if arguments.figures:
        arguments.figures.mkdir(parents=True, exist_ok=True)
    for name in arguments.parts or parts:
        parts[name](arguments.figures)


if __name__ == "__main__":
    main()
