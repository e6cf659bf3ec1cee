"""Batched inference on LiteRT, or on tflite-runtime where that is what is installed."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.contracts.archives import unpack_arrays
from edge.contracts.bundle import SELF_TEST, Archive
from edge.contracts.errors import PolarpulseError

# Runtimes round differently, tflite-runtime by a step in some logits. A broken one is off by far more.
SELF_TEST_TOLERANCE_STEPS = 3
_SELF_TEST_BYTES, _SELF_TEST_ROWS = 8 << 20, 1024
# A batch goes through in parts if a layer would give more, so that a large model takes little memory.
_LAYER_VALUES = 2 << 20

Vectors = Mapping[str, NDArray[Any]]


class Network:
    """A TFLite model that takes any batch size. Its inputs are in order of falling rank: shape, summary."""

    def __init__(self, model: bytes, source: str, spare_rows: int = 0) -> None:
        """Up to `spare_rows` are computed for nothing, where that is cheaper than resizing the tensors."""
        self._source, self._spare_rows = source, spare_rows
        try:
            # The runtime announces its delegate on descriptor 2, and has no switch for that.
            with quiet_stderr():
                self._interpreter = _interpreter_class(source)(model_content=model, num_threads=1)
                self._interpreter.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            raise self._failure(error) from None
        self.inputs: list[dict[str, Any]] = sorted(
            self._interpreter.get_input_details(), key=lambda tensor: -len(tensor["shape"])
        )
        self.output: dict[str, Any] = self._interpreter.get_output_details()[0]
        self._row_shapes = [tuple(int(size) for size in tensor["shape"][1:]) for tensor in self.inputs]
        self._views = [self._interpreter.tensor(tensor["index"]) for tensor in self.inputs]
        self._batch = 0
        activations = (
            math.prod(tensor["shape"])
            for tensor in self._interpreter.get_tensor_details()
            if -1 in tensor["shape_signature"][:1]
        )
        self._most_rows = max(1, _LAYER_VALUES // max(activations, default=1))

    def __call__(self, *inputs: NDArray[Any]) -> NDArray[Any]:
        """The logits of a batch. A model with one input is given only the first."""
        interpreter, batch, most = self._interpreter, len(inputs[0]), self._most_rows
        if batch > most:
            parts = (self(*(values[at : at + most] for values in inputs)) for at in range(0, batch, most))
            return np.concatenate(list(parts))
        try:
            if not 0 <= self._batch - batch <= self._spare_rows:
                for tensor, shape in zip(self.inputs, self._row_shapes, strict=True):
                    interpreter.resize_tensor_input(tensor["index"], (batch, *shape))
                interpreter.allocate_tensors()
                self._batch = batch
            for view, shape, values in zip(self._views, self._row_shapes, inputs, strict=False):
                np.copyto(view()[:batch], values.reshape(batch, *shape), casting="no")
            interpreter.invoke()
        except (RuntimeError, TypeError, ValueError) as error:
            raise self._failure(error) from None
        logits: NDArray[Any] = interpreter.get_tensor(self.output["index"])[:batch]
        return logits

    def _failure(self, error: Exception) -> PolarpulseError:
        return PolarpulseError(f"{self._source}: the network does not run: {' '.join(str(error).split())}")


def self_test(
    bundle: Archive[Any], replay: Callable[[Vectors], Iterable[tuple[NDArray[Any], NDArray[Any]]]]
) -> None:
    """`replay` runs the bundle's vectors, and pairs each output with the one that was stored."""
    try:
        vectors = unpack_arrays(bundle.member(SELF_TEST), _SELF_TEST_BYTES)
        if max(map(len, vectors.values())) > _SELF_TEST_ROWS:
            raise ValueError(f"it has over {_SELF_TEST_ROWS:,} vectors, which is the limit")
        worst = max(int(np.abs(found.astype(int) - stored).max()) for found, stored in replay(vectors))
    except (KeyError, TypeError, ValueError) as error:
        raise PolarpulseError(f"{bundle.source}: the bundle is damaged: {SELF_TEST}: {error}") from None
    if worst > SELF_TEST_TOLERANCE_STEPS:
        raise PolarpulseError(
            f"{bundle.source}: failed its self-test: this machine's runtime gives logits up to {worst} steps "
            "away from those in the bundle; reinstall ai-edge-litert, or quantise the model again"
        )


def _interpreter_class(source: str) -> Any:
    try:
        from ai_edge_litert.interpreter import Interpreter
    except ImportError as error:
        try:
            from tflite_runtime.interpreter import Interpreter
        except ImportError:
            raise PolarpulseError(f"{source}: running a model needs ai-edge-litert ({error})") from None
    return Interpreter


@contextmanager
def quiet_stderr() -> Iterator[None]:
    """Discard what native code writes to descriptor 2."""
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as sink:
            os.dup2(sink.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
