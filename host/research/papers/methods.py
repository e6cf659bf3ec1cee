"""The methods by name, and which of them each study runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module

import numpy as np

from edge.contracts.bundle import INT8_MODEL
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument
from edge.pulses.network import Network
from host.research.papers.dense_sampling import DENSITIES, fit_network, fit_svm
from host.research.papers.polarisation import visible_parameters
from host.research.papers.trial import Fitted, Trial
from host.research.papers.waveforms import Floats, Observed
from host.training.metrics import logits_of
from host.training.model_summary import describe_model
from host.training.trainer import train_folder


@dataclass(frozen=True)
class Method:
    description: str
    fit: Callable[[Trial], Fitted]
    needs_analysers: bool


def _fit_default(trial: Trial) -> Fitted:
    bundle = train_folder(trial.dataset.folder, seed=trial.seed, epochs=trial.epochs)
    network, anatomy = Network(bundle.member(INT8_MODEL), bundle.source), describe_model(bundle)

    def score(observed: Observed) -> Floats:
        return logits_of(network, observed.pulses, bundle.manifest.encoding).astype(np.float32)

    details = {key: anatomy[key] for key in ("parameters", "macs", "model_id")}
    return Fitted(score, details | {"float_accuracy": bundle.manifest.results["float"]["accuracy"]})


def _with_tensorflow(function: str) -> Callable[[Trial], Fitted]:
    """It takes seconds to import, and the seawater methods do without it."""
    return lambda trial: getattr(import_module("host.research.papers.segment_networks"), function)(trial)


def _sampling(parts: int | None) -> str:
    return {1: "the pulse's average", None: "every sample of the pulse"}.get(
        parts, f"{parts} parts of the pulse"
    )


METHODS = {
    "default": Method("The int8 model of host train", _fit_default, False),
    **{
        f"{family}-{density}": Method(f"{classifier} on {_sampling(parts)}", partial(fit, parts=parts), True)
        for family, classifier, fit in (
            ("plp", "5-6-4 sigmoid network", fit_network),
            ("svm", "SVM", fit_svm),
        )
        for density, parts in DENSITIES.items()
    },
    "cnn": Method("VGG-style CNN on the raw segment", _with_tensorflow("fit_cnn"), False),
    "fc-segment": Method("Dense network on the raw segment", _with_tensorflow("fit_segment_network"), False),
    "fc-peak": Method("Dense network on the peak's polarisation", _with_tensorflow("fit_peak_network"), True),
}
STUDIES = {
    "seawater": ("default", *(name for name in METHODS if name.startswith(("plp-", "svm-")))),
    "aerosol": ("default", "cnn", "fc-segment", "fc-peak", "plp-ave", "plp-all"),
}
EVERY_METHOD = "all"


def choose_methods(study: str, names: Sequence[str], instrument: Instrument) -> list[str]:
    """The methods asked for, or the study's own, once it is known that the instrument can feed them."""
    names = [name.lower() for name in names]
    for name in names:
        if name not in (*METHODS, EVERY_METHOD):
            raise PolarpulseError(f"no method is called '{name}'; use {', '.join(METHODS)} or {EVERY_METHOD}")
    chosen = list(METHODS if EVERY_METHOD in names else dict.fromkeys(names or STUDIES[study]))
    needy = [name for name in chosen if METHODS[name].needs_analysers]
    if needy and not visible_parameters(instrument):
        cause = (
            "its analysers do not give the intensity and one of q, u and v at any angle; correct them"
            if instrument.optics.analysers
            else "it does not state its analysers; add [optics] analysers to its file, such as "
            '[0, 45, "lcp", "rcp"]'
        )
        others = ", ".join(name for name, method in METHODS.items() if not method.needs_analysers)
        raise PolarpulseError(
            f"instrument '{instrument.name}': {needy[0]} needs Stokes parameters, and {cause}, or choose "
            f"with --method among {others}"
        )
    return chosen
