"""What the papers do with a trained classifier, beyond scoring it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from host.research.papers.published import FOUR_ALGAE, SUSPENSIONS
from host.research.papers.segments import Segmenter
from host.research.papers.trial import Labels, Trial
from host.research.papers.waveforms import Floats


def mixed_suspensions(
    classes: Sequence[str], labels: Labels, scores: Mapping[str, Floats], rng: np.random.Generator
) -> dict[str, Any]:
    """Mix held-out particles in the paper's proportions, and count them with each method.

    The paper's classifier knew only the four mixed classes, so here each method chooses among those.
    """
    names = FOUR_ALGAE if set(FOUR_ALGAE) <= set(classes) else classes[: len(FOUR_ALGAE)]
    mixed = [classes.index(name) for name in names]
    members = [np.flatnonzero(labels == label) for label in mixed]
    wanted = np.array(SUSPENSIONS)[:, : len(mixed)]
    # No particle is in one suspension twice, so a small test set makes smaller suspensions.
    share = min(1, *(len(rows) / most for rows, most in zip(members, wanted.max(axis=0), strict=True)))
    preset = np.maximum(1, np.round(share * wanted)).astype(int)
    groups = [
        np.concatenate([rng.permutation(rows)[:count] for rows, count in zip(members, counts, strict=True)])
        for counts in preset
    ]
    counted = {
        name: [
            np.bincount(one[rows][:, mixed].argmax(axis=1), minlength=len(mixed)).tolist() for rows in groups
        ]
        for name, one in scores.items()
    }
    return {"classes": list(names), "preset": preset.tolist(), "counted": counted}


def largest_count_error(preset: Sequence[Sequence[int]], counted: Sequence[Sequence[int]]) -> float:
    return float(np.abs(np.divide(counted, preset) - 1).max())


def similarity(types: Sequence[str], labels: Labels, scores: Floats) -> dict[str, list[float]]:
    """For each type that was never trained on, the share of its particles that got each answer."""
    answers = scores.argmax(axis=1)
    return {
        name: (
            np.bincount(answers[labels == label], minlength=scores.shape[1]) / np.sum(labels == label)
        ).tolist()
        for label, name in enumerate(types)
    }


def most_typical(scores: Floats, classes: int) -> NDArray[np.intp]:
    """The row in which each class leads its nearest rival by most. Probabilities would tie at 1."""
    leads = [scores[:, label] - np.delete(scores, label, axis=1).max(axis=1) for label in range(classes)]
    return np.asarray(np.argmax(leads, axis=1))


def top_ranked(trial: Trial, scores: Floats) -> dict[str, Any]:
    """For each class, the held-out particle that is most surely taken for it, and where to find it."""
    folder, test = trial.dataset.folder, trial.test
    segmenter = Segmenter(trial.geometry, trial.train.waveforms)
    examples = {}
    for name, row in zip(trial.classes, most_typical(scores, len(trial.classes)), strict=True):
        position = test.pulses.position[row].item()
        examples[name] = {
            "true_class": trial.classes[test.pulses.label[row]],
            "recording": folder.recordings[test.pulses.recording[row]]
            .path.relative_to(folder.path)
            .as_posix(),
            **({"window": int(position)} if folder.segmented else {"time_s": position}),
            "signal": [
                [float(f"{value:.4g}") for value in sample]
                for sample in segmenter.segments([test.waveforms[row]])[0].tolist()
            ],
        }
    instrument = folder.instrument
    return {
        "channels": list(instrument.channels),
        "unit": instrument.unit,
        "sample_s": segmenter.sample_s,
        "examples": examples,
    }
