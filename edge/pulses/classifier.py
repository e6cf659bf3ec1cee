"""Runs a bundle's int8 network on encoded pulses, and rejects those that are unlike its classes."""

import io
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cython_ext.decision import Decider
from cython_ext.encode import quantise_summary
from edge.contracts.bundle import INT8_MODEL, Bundle
from edge.contracts.errors import PolarpulseError
from edge.contracts.manifest import INPUT_CODES_PER_UNIT, Encoding, Manifest, feature_count
from edge.contracts.particles import UNKNOWN, UNLABELLED, Flag
from edge.pulses.cells import CellFinder
from edge.pulses.network import Network, self_test

# A live node's batches are of one pulse, or two, or five.
_SPARE_ROWS = 8


class Decision(NamedTuple):
    top_class: NDArray[np.int16]
    label: NDArray[np.int16]
    score: NDArray[np.float32]
    grade: NDArray[np.uint8]

    @classmethod
    def unlabelled(cls, count: int) -> "Decision":
        top_class, label = np.full((2, count), UNLABELLED, np.int16)
        return cls(top_class, label, np.full(count, np.nan, np.float32), np.zeros(count, np.uint8))


def summary_codes(summary: NDArray[np.float32], encoding: Encoding) -> NDArray[np.int8]:
    centre, scale = np.array([encoding.summary_centre, encoding.summary_scale], np.float32)
    return quantise_summary(summary, centre, scale)


def pack_self_test(shape: NDArray[np.int8], summary: NDArray[np.int8], logits: NDArray[np.int8]) -> bytes:
    packed = io.BytesIO()
    np.savez(packed, shape=shape, summary=summary, logits=logits)
    return packed.getvalue()


class Classifier:
    """Exists only for a bundle whose network has passed its self-test on this machine."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.network = Network(bundle.member(INT8_MODEL), bundle.source, _SPARE_ROWS)
        self._check_tensors()
        self_test(bundle, lambda kept: [(self.network(kept["shape"], kept["summary"]), kept["logits"])])
        self._decider = _decider(bundle.manifest, self.network.output["quantization"][0])
        coincident = np.arange(256) & int(Flag.COINCIDENT)
        reach = np.where(coincident, bundle.manifest.rejection.coincident_reach, 1)
        self._reach_by_flags = reach.astype(np.float32)
        field, outputs = bundle.manifest.field, len(bundle.manifest.outputs)
        self._cells = (
            CellFinder(field, outputs, bundle.manifest.margin_bins) if field and field.cells else None
        )

    def decide(
        self,
        shape: NDArray[np.int8],
        summary: NDArray[np.float32],
        flags: NDArray[np.uint8] | None = None,
        logits: NDArray[np.int8] | None = None,
    ) -> Decision:
        """Training gives `logits` of its own, to see what pulses would get had they not been learnt."""
        manifest = self.bundle.manifest
        codes = summary_codes(summary, manifest.encoding)
        reach = np.ones(len(codes), np.float32) if flags is None else self._reach_by_flags.take(flags)
        logits = self.network(shape, codes) if logits is None else logits
        decision = Decision(*self._decider.decide(logits, codes, reach))
        lowest, highest = manifest.rejection.log2_height
        decision.label[(summary[:, 0] < lowest) | (summary[:, 0] > highest)] = UNKNOWN
        if self._cells:
            # What is rejected goes among the background, which is the last output.
            output = np.maximum(decision.label, -1)
            decision.grade[:] = self._cells.find(np.hstack([codes, logits]), output, decision.grade)
            decision.label[:] = self._cells.labels.take(decision.grade)
        if manifest.field:
            for column in (decision.top_class, decision.label):
                column[column == len(manifest.classes)] = UNKNOWN
        return decision

    def _check_tensors(self) -> None:
        manifest, network = self.bundle.manifest, self.network
        channels = len(manifest.instrument.channels)
        sizes = [math.prod(tensor["shape"][1:]) for tensor in [*network.inputs, network.output]]
        inputs = [manifest.encoding.framing.bins * channels, feature_count(channels)]
        if sizes != [*inputs[: len(network.inputs)], len(manifest.outputs)]:
            raise PolarpulseError(f"{self.bundle.source}: the network's tensors do not fit its manifest")
        takes_codes = all(
            tensor["dtype"] == np.int8
            and tensor["quantization"][1] == 0
            and math.isclose(tensor["quantization"][0] * INPUT_CODES_PER_UNIT, 1, rel_tol=1e-3)
            for tensor in network.inputs
        )
        if not takes_codes or network.output["dtype"] != np.int8:
            raise PolarpulseError(f"{self.bundle.source}: the network is not int8; run `host quantise` on it")


def _decider(manifest: Manifest, logit_step: float) -> Decider:
    classes, rejection, steps_below = len(manifest.outputs), manifest.rejection, np.arange(256)
    margin_steps = manifest.correction.margin_steps if manifest.correction else ()
    return Decider(
        # Softmax needs only how many steps each logit lies below the top one.
        np.exp(-logit_step * steps_below),
        (steps_below[:, None] < np.array(margin_steps)).sum(axis=1),
        rejection.watched_logits or [()] * classes,
        rejection.regions or [()] * classes,
        feature_count(len(manifest.instrument.channels)),
        UNKNOWN,
    )
