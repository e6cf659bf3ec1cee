"""`host reproduce`: a paper's methods and our model, trained and scored on one split by particle."""

import math
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from edge.console import note, progress
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument, load_instrument, unit_factor
from edge.contracts.particles import EMPTY, RESERVED_LABELS
from host.readers.folder import DataFolder, read_data_folder
from host.research.papers import experiments
from host.research.papers.methods import METHODS, STUDIES, choose_methods
from host.research.papers.published import PUBLISHED, UNSEEN_AEROSOLS
from host.research.papers.trial import Trial, prepare_trial
from host.research.papers.waveforms import Floats, Observed, common_rate_hz, observe
from host.training.metrics import confusion_of, scores_of
from host.training.selection import select_pulses
from hw_sim.testing import Simulation, record_data

HELD_OUT = 3000

# One of a class's recordings is held out, and of its particles a little more than this share pass alone.
_RECORDINGS, _USABLE_SHARE = 4, 0.82
_UNSEEN_PER_TYPE = 500


def reproduce(
    study: str,
    data: str | Path | None = None,
    instrument: Instrument | str | Path | None = None,
    *,
    methods: Sequence[str] = (),
    unseen: str | Path | None = None,
    held_out: int | None = None,
    seed: int = 0,
    epochs: int | None = None,
) -> dict[str, Any]:
    """Without `data`, simulate enough for about `held_out` test pulses. The result is ready for JSON."""
    if study not in STUDIES:
        raise PolarpulseError(f"no study is called '{study}'; use {' or '.join(STUDIES)}")
    instrument = load_instrument(instrument or study)
    names = choose_methods(study, methods, instrument)
    if data is not None and held_out is not None:
        raise PolarpulseError(f"{data}: --held-out sizes a simulation, and DATA has its own size; give one")
    if data is None and unseen is not None:
        raise PolarpulseError(f"{unseen}: --unseen goes with DATA from the same instrument; give DATA too")
    # Products this small gain nothing from threads, whose number would change the sums.
    with tempfile.TemporaryDirectory(prefix="polarpulse-") as scratch, threadpool_limits(1):
        if data is None:
            data, unseen = _simulate(Path(scratch), study, instrument, held_out or HELD_OUT, seed)
        folder = read_data_folder(data, instrument)
        strangers = None if unseen is None else _read_unseen(Path(unseen), folder)
        common_rate_hz(folder, *filter(None, [strangers]))
        return _compare(study, prepare_trial(folder, seed, epochs), names, strangers)


def _simulate(
    scratch: Path, study: str, instrument: Instrument, held_out: int, seed: int
) -> tuple[Path, Path | None]:
    data, unseen = scratch / "data", scratch / "unseen"
    classes = len(Simulation(instrument, setup=study).classes)
    per_class = math.ceil(held_out * _RECORDINGS / _USABLE_SHARE / classes)
    note(f"Simulating {per_class:,} particles of each of {classes} classes")
    with progress("Simulating", 1) as advance:
        record_data(
            data, instrument, per_class, recordings=_RECORDINGS, seed=seed, advance=advance, setup=study
        )
    if study != "aerosol":
        return data, None
    mixture = dict.fromkeys(UNSEEN_AEROSOLS, 1)
    record_data(
        unseen, instrument, _UNSEEN_PER_TYPE, recordings=1, seed=seed + 1, setup=study, mixture=mixture
    )
    return data, unseen


def _read_unseen(path: Path, folder: DataFolder) -> DataFolder:
    unseen = read_data_folder(path, folder.instrument, least_classes=1)
    if (
        unseen.segmented != folder.segmented
        or unit_factor(unseen.instrument.unit, folder.instrument.unit) is None
    ):
        raise PolarpulseError(
            f"{path}: its recordings must be like those of {folder.path}: "
            f"{'cut' if folder.segmented else 'continuous'}, and in the unit '{folder.instrument.unit}'"
        )
    return unseen


def _compare(study: str, trial: Trial, names: Sequence[str], unseen: DataFolder | None) -> dict[str, Any]:
    folder, labels = trial.dataset.folder, trial.test.pulses.label
    strangers = unseen and _observe_unseen(unseen, trial)
    methods: dict[str, Any] = {}
    scores: dict[str, Floats] = {}
    for number, name in enumerate(names, start=1):
        note(f"{number}/{len(names)} {name}: {METHODS[name].description}")
        started_s = time.process_time()
        fitted = METHODS[name].fit(trial)
        scores[name] = fitted.score(trial.test)
        methods[name] = {"description": METHODS[name].description, **_scored(trial, scores[name])}
        if unseen and strangers:
            methods[name]["similarity"] = experiments.similarity(
                unseen.classes, strangers.pulses.label, fitted.score(strangers)
            )
        methods[name] |= {"cpu_s": round(time.process_time() - started_s, 1), **fitted.details}

    result = {
        "study": study,
        "origin": folder.origin,
        "instrument": folder.instrument.name,
        "classes": list(trial.classes),
        "seed": trial.seed,
        "epochs": trial.epochs,
        "data": trial.dataset.provenance(),
        "skipped": [str(path) for path in folder.skipped],
        "methods": methods,
        "published": PUBLISHED[study],
    }
    if study == "seawater":
        rng = np.random.default_rng(trial.seed)
        return result | {"suspensions": experiments.mixed_suspensions(trial.classes, labels, scores, rng)}
    judge = "cnn" if "cnn" in scores else names[0]
    return result | {"top_ranked": {"method": judge, **experiments.top_ranked(trial, scores[judge])}}


def _observe_unseen(unseen: DataFolder, trial: Trial) -> Observed:
    selection = select_pulses(unseen, trial.dataset.encoding.framing, np.random.default_rng(0))
    return observe(unseen, selection.pulses)


def _scored(trial: Trial, scores: Floats) -> dict[str, Any]:
    """No held-out pulse is empty, so that answer is a mistake and has a column but no row."""
    answers = [*trial.classes, RESERVED_LABELS[EMPTY]][: scores.shape[1]]
    confusion = confusion_of(trial.test.pulses.label, scores.argmax(axis=1), len(answers))
    result = scores_of(confusion[: len(trial.classes)], trial.classes)
    error = math.sqrt(result["accuracy"] * (1 - result["accuracy"]) / len(scores))
    return result | {"accuracy_error": error, "answers": answers}
