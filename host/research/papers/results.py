"""The layout of a study's result, and the papers' own figures, which are of measured particles."""

from typing import Any, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

# Dunaliella salina, Cryptomonas, Chaetoceros debilis and Phaeocystis globosa, in the paper's order.
FOUR_ALGAE = ("dunaliella", "cryptomonas", "chaetoceros", "phaeocystis")
# Particles of each in the paper's three mixed suspensions.
SUSPENSIONS = ((100, 100, 100, 100), (200, 300, 100, 200), (200, 400, 100, 300))
# The simulator's stand-ins for the types that the aerosol paper never trained on.
UNSEEN_AEROSOLS = ("carbon-black", "fly-ash", "psl-700nm", "psl-2um", "sodium-chloride", "titania-nanowire")

PUBLISHED: dict[str, dict[str, Any]] = {
    "seawater": {
        "paper": "Optimized Classification of Suspended Particles in Seawater by Dense Sampling of Polarized "
        "Light Pulses",
        "protocol": "11,000 rows, shuffled and split 70 to 30",
        # Its tables 3, 1 and 4.
        "accuracy": {
            "8 classes": {"plp-ave": 0.8020, "plp-all": 0.9090},
            "4 algae": {"plp-ave": 0.8077, "plp-all": 0.9732, "svm-ave": 0.7438, "svm-all": 0.9457},
        },
        # Its table 2.
        "suspensions": {
            "plp-ave": [[115, 104, 133, 40], [292, 258, 80, 194], [280, 320, 84, 286]],
            "plp-all": [[115, 103, 99, 75], [214, 308, 108, 194], [234, 364, 100, 268]],
        },
    },
    "aerosol": {
        "paper": "a study of 2021 that classifies single aerosol particles with a CNN",
        "protocol": "10,000 consecutive segments of each type to train and validate, the rest to test",
        "accuracy": {"6 aerosols": {"cnn": 0.98}},
        "ranking": ["cnn", "fc-segment", "fc-peak"],
        "similarity": {
            "other carbonaceous particles": "carbon spheres or mesoporous carbon",
            "fly ash": "carbon spheres and sodium nitrate",
            "PSL of two other sizes": "1 µm PSL",
            "sodium chloride": "sodium sulphate or nitrate",
            "titanium oxide nanowires": "mesoporous carbon, carbon spheres and Arizona dust",
        },
    },
}


class LearningCurve(TypedDict):
    """On the validation set, after each epoch."""

    accuracy: list[float]
    mse: list[float]


class LeakResult(TypedDict):
    leaky: bool
    leaky_accuracy: float
    accuracy_on_new_particles: float
    rows: int
    particles: int


class MethodDetails(TypedDict, total=False):
    """What only some methods report."""

    model_id: str
    float_accuracy: float
    parameters: int
    macs: int
    empty_recall: float
    learning_curve: LearningCurve
    shuffled_by_sample: LeakResult
    cost: float
    gamma: float
    support_vectors: int
    similarity: dict[str, list[float]]


class MethodResult(MethodDetails):
    description: str
    accuracy: float
    balanced_accuracy: float
    recall: dict[str, float]
    confusion: list[list[int]]
    accuracy_error: float
    answers: list[str]
    cpu_s: float


class Suspensions(TypedDict):
    classes: list[str]
    preset: list[list[int]]
    counted: dict[str, list[list[int]]]


class TopRanked(TypedDict):
    method: str
    channels: list[str]
    unit: str
    sample_s: float
    examples: dict[str, dict[str, Any]]


class StudyResult(TypedDict):
    study: str
    origin: str
    instrument: str
    classes: list[str]
    seed: int
    epochs: int | None
    data: dict[str, Any]
    skipped: list[str]
    methods: dict[str, MethodResult]
    published: dict[str, Any]
    suspensions: NotRequired[Suspensions]
    top_ranked: NotRequired[TopRanked]


def add_epoch(curve: LearningCurve, probabilities: NDArray[Any], labels: NDArray[np.int16]) -> None:
    of_truth = probabilities[np.arange(len(labels)), labels]
    squares = np.square(probabilities).sum() - 2 * of_truth.sum() + len(labels)
    curve["accuracy"].append(float(np.mean(probabilities.argmax(axis=1) == labels)))
    curve["mse"].append(max(0.0, float(squares / probabilities.size)))
