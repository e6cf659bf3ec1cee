"""The charts that only a study has, each as an SVG document."""

import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from host.research.papers.dense_sampling import DENSITIES
from host.web.charts import drawing

Methods = Mapping[str, Mapping[str, Any]]


def accuracy_against_density(methods: Methods, origin: str) -> bytes:
    """The honest scores on the left and the leaky ones on the right, on one scale."""

    def series(family: str, read: Any) -> list[float]:
        found = (methods.get(f"{family}-{density}") for density in DENSITIES)
        return [100 * read(method) if method else math.nan for method in found]

    with drawing(3.8, svg := io.BytesIO()) as figure:
        has_network = any(name.startswith("plp-") for name in methods)
        honest, *others = figure.subplots(1, 1 + has_network, sharey=True, squeeze=False)[0]
        places = range(len(DENSITIES))
        for family, label in (("plp", "5-6-4 network"), ("svm", "SVM")):
            accuracy = series(family, lambda one: one["accuracy"])
            if not np.isnan(accuracy).all():
                errors = series(family, lambda one: one["accuracy_error"])
                honest.errorbar(places, accuracy, errors, marker="o", capsize=3, label=label)
        if "default" in methods:
            honest.axhline(
                100 * methods["default"]["accuracy"], color="k", ls="--", label="default int8 model"
            )
        honest.set(title=f"Split by particle (origin: {origin})", ylabel="accuracy (%)")
        for leaky in others:
            for key, style, label in (
                ("leaky_accuracy", "C3x:", "LEAKY: rows of the particles trained on"),
                ("accuracy_on_new_particles", "C7o-", "the same network, rows of new particles"),
            ):
                rows = series("plp", lambda one, key=key: one["shuffled_by_sample"][key])
                leaky.plot(places, rows, style, label=label)
            leaky.set_title(f"Shuffled by sample (origin: {origin})")
        for axes in (honest, *others):
            axes.set_xticks(places, [density.capitalize() for density in DENSITIES])
            axes.set_xlabel("parts in a pulse")
            axes.legend()
    return svg.getvalue()


def learning_curves(methods: Methods, origin: str) -> bytes:
    with drawing(3.4, svg := io.BytesIO()) as figure:
        left, right = figure.subplots(1, 2)
        for name, method in methods.items():
            curve = method["learning_curve"]
            epochs = np.arange(1, len(curve["mse"]) + 1)
            left.plot(epochs, 100 * np.array(curve["accuracy"]), linewidth=1.2, label=name)
            right.plot(epochs, curve["mse"], linewidth=1.2)
        left.set(ylabel="accuracy (%)")
        right.set(ylabel="mean square error", ylim=(0, None))
        for axes in (left, right):
            axes.set(xlabel="epoch", title=f"Validation set (origin: {origin})")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        left.legend(loc="lower right")
    return svg.getvalue()
