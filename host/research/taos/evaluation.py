"""How a model's answers match the folders that the patterns came from."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from host.research.taos.model import DEFECTIVE, UNKNOWN, Answers
from host.research.taos.patterns import Array
from host.training.metrics import confusion_of, scores_of


def score(classes: Sequence[str], truth: Array, answers: Answers) -> dict[str, Any]:
    """Shares are of the frames that pass the gate. For a class that the model lacks, `unknown` is right."""
    columns = [*classes, UNKNOWN, DEFECTIVE]
    counts = {
        name: {label: int(np.sum(answers.label[truth == name] == label)) for label in columns}
        for name in np.unique(truth).tolist()
    }
    sound = answers.label != DEFECTIVE
    right = np.where(np.isin(truth, classes), truth, UNKNOWN)
    place = np.vectorize(columns.index, otypes=[int])
    confusion = confusion_of(place(right[sound]), place(answers.label[sound]), len(classes) + 1)
    return scores_of(confusion, columns[:-1]) | {
        "classes": list(classes),
        "patterns": int(sound.sum()),
        "defective": int((~sound).sum()),
        "counts": counts,
    }


def answer_table(result: dict[str, Any]) -> list[list[object]]:
    """A header, then for each folder the shares of its sound frames and the number of the others."""
    labels = [*result["classes"], UNKNOWN]
    rows: list[list[object]] = [["folder", "patterns", *labels, "defective frames"]]
    for name, counts in result["counts"].items():
        sound = sum(counts[label] for label in labels)
        shares = (f"{counts[label] / sound:.1%}" if sound else "-" for label in labels)
        rows.append([name, sound, *shares, counts[DEFECTIVE]])
    return rows
