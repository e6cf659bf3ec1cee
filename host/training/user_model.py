"""A user's Keras model, checked and rewired to take the node's inputs and give logits."""

from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.contracts.archives import unzip
from edge.contracts.documents import parse_json
from edge.contracts.errors import PolarpulseError
from edge.contracts.manifest import MAX_BINS, Encoding, feature_count
from host.readers.folder import DataFolder
from host.training.conversion import unreadable
from host.training.networks import Model, Tensor, input_tensors
from host.training.tf_import import keras, silenced

layers = keras.layers
# At inference, each of these scales and shifts every value of a vector on its own.
_ELEMENTWISE = (layers.Normalization, layers.BatchNormalization, layers.Rescaling, layers.Dropout)
_SQUASHES = ("softmax", "log_softmax", "sigmoid")
# With its optimiser's state, a file is three times the network that a bundle must hold twice over.
_MOST_BYTES = 256 << 20


class UserModel:
    def __init__(self, path: Path, folder: DataFolder) -> None:
        try:
            # Keras itself unpacks and parses whatever it is given.
            if path.is_file():
                parse_json(unzip(path.read_bytes(), _MOST_BYTES).get("config.json", "{}"))
            with silenced():
                model = keras.saving.load_model(path, compile=False, safe_mode=True)
                self._model = keras.Model(model.inputs, model.outputs)
        except Exception as error:
            raise unreadable(path, error) from None
        self._path = path
        self._channels, self._classes = len(folder.instrument.channels), len(folder.classes)
        self.bins = self._check_inputs(path, folder)
        sizes = [tuple(tensor.shape[1:]) for tensor in self._model.outputs]
        if sizes != [(self._classes,)] and (sizes, self._classes) != ([(1,)], 2):
            raise PolarpulseError(
                f"{path}: its output has the shape {' and '.join(map(str, sizes))}, but {folder.path} has "
                f"{self._classes} classes; give it one output for each"
            )

    def _check_inputs(self, path: Path, folder: DataFolder) -> int:
        sizes = sorted((tuple(tensor.shape[1:]) for tensor in self._model.inputs), key=len, reverse=True)
        shape, summary = sizes[0], (feature_count(self._channels),)
        bins = shape[-2] if len(shape) > 1 else None
        fits = shape in ((bins, self._channels), (1, bins, self._channels)) and sizes[1:] in ([], [summary])
        if not fits or bins is None or bins > MAX_BINS:
            raise PolarpulseError(
                f"{path}: its input has the shape {' and '.join(map(str, sizes))}, but pulses of instrument "
                f"'{folder.instrument.name}' come as (bins, {self._channels}), with up to {MAX_BINS} bins, "
                f"and optionally a summary {summary}; train it on the arrays of encode_data"
            )
        return int(bins)

    def adapted(self, encoding: Encoding) -> Model:
        shape, summary = input_tensors(self.bins, self._channels)
        wiring = _Rewiring(self._model, shape, summary, encoding)
        feed = [summary if len(tensor.shape) == 2 else shape for tensor in self._model.inputs]
        with silenced():
            clone = keras.models.clone_model(
                self._model,
                input_tensors=keras.tree.pack_sequence_as(self._model.input, feed),
                clone_function=lambda layer: layer,
                call_function=wiring.call,
            )
            network = keras.Model([shape, summary][: len(feed)], clone.outputs[0], name="pulse_classifier")
            probe = np.asarray(network([np.zeros((1, *x.shape[1:]), np.float32) for x in network.inputs]))
        if probe.min() >= 0 and abs(probe.sum() - 1) < 1e-5:
            raise PolarpulseError(
                f"{self._path}: it gives probabilities from inside a nested model or layer; make the softmax "
                "its last layer, or leave it out"
            )
        return network


class _Rewiring:
    """Calls a model's layers again, on the node's inputs and without the final softmax.

    In natural units the summary's values differ so much in size that one int8 scale would wipe out the small
    ones. So the way back from codes to units stays pending, and goes into the weights of the next Dense.
    """

    def __init__(self, model: Model, shape: Tensor, summary: Tensor, encoding: Encoding) -> None:
        self._last = model.operations[-1]
        self._names = (f"polarpulse_{number}" for number in count(1))
        self._shape = shape
        wanted = max((tensor.shape[1:] for tensor in model.inputs), key=len)
        if any(type(operation).__name__ == "Concatenate" for operation in model.operations):
            shape = self._insulated(shape)
        self._reshaped = layers.Reshape(wanted, name=next(self._names))(shape)
        # By a tensor's name: the scale and shift that would turn it into what the user's model expects.
        self._pending: dict[str, NDArray[np.float32]] = {
            summary.name: np.array([encoding.summary_scale, encoding.summary_centre], np.float32)
        }

    def call(self, layer: Any, *arguments: Any, **options: Any) -> Any:
        if layer is not self._last:
            return self._apply(layer, arguments, options)
        activation = getattr(getattr(layer, "activation", None), "__name__", type(layer).__name__.lower())
        if activation in _SQUASHES and isinstance(layer, layers.Dense):
            logits = self._dense(arguments[0], *_weights_of(layer))
        elif activation in _SQUASHES:
            logits = self._settle(arguments[0])
        else:
            logits = self._apply(layer, arguments, options)
        # A single output is the log-odds of the second class.
        return self._dense(logits, np.array([[-0.5, 0.5]]), np.zeros(2)) if logits.shape[-1] == 1 else logits

    def _apply(self, layer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        tensors = keras.tree.flatten(arguments)
        if any(getattr(tensor, "name", None) in self._pending for tensor in tensors):
            if isinstance(layer, layers.Dense):
                return self._dense(tensors[0], *_weights_of(layer), activation=layer.activation)
            if isinstance(layer, _ELEMENTWISE):
                scale, shift = self._affine(tensors[0])
                at_zero, at_one = np.asarray(layer(np.array([shift, shift + scale])))
                same = layers.Identity(name=next(self._names))(tensors[0])
                return self._defer(same, np.array([at_one - at_zero, at_zero]))
            if isinstance(layer, layers.Concatenate):
                joined = layer(
                    [self._insulated(one) if one.name in self._pending else one for one in tensors]
                )
                return self._defer(joined, np.hstack([self._affine(tensor) for tensor in tensors]))
        arguments, options = keras.tree.map_structure(self._settle, (arguments, options))
        return layer(*arguments, **options)

    def _insulated(self, tensor: Tensor) -> Tensor:
        """A copy. All that int8 concatenates shares one scale, which must not reach back to the inputs."""
        size, options = tensor.shape[-1], {"use_bias": False, "name": next(self._names)}
        copy = layers.Dense(size, **options) if len(tensor.shape) == 2 else layers.Conv2D(size, 1, **options)
        result = copy(tensor)
        copy.set_weights([np.eye(size).reshape(copy.kernel.shape)])
        return result

    def _affine(self, tensor: Tensor) -> NDArray[np.float32]:
        identity = np.repeat(np.array([[1], [0]], np.float32), tensor.shape[-1], axis=1)
        return self._pending.get(tensor.name, identity)

    def _defer(self, tensor: Tensor, affine: NDArray[np.float32]) -> Tensor:
        self._pending[tensor.name] = affine
        return tensor

    def _settle(self, value: Any) -> Any:
        if value is self._shape:
            return self._reshaped
        if getattr(value, "name", None) in self._pending:
            return self._dense(value, np.eye(value.shape[-1]), np.zeros(value.shape[-1]))
        return value

    def _dense(self, tensor: Tensor, kernel: Any, bias: Any, activation: Any = None) -> Tensor:
        scale, shift = self._affine(tensor)
        dense = layers.Dense(len(bias), activation=activation, name=next(self._names))
        result = dense(tensor)
        dense.set_weights([scale[:, None] * kernel, bias + shift @ kernel])
        return result


def _weights_of(dense: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    return np.asarray(dense.kernel), np.asarray(dense.bias) if dense.use_bias else np.zeros(dense.units)
