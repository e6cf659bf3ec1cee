"""A Keras network as members of a bundle: TFLite models, its architecture in JSON and weights in .npz."""

import io
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.contracts.archives import unpack_arrays
from edge.contracts.bundle import MAX_BUNDLE_BYTES, Bundle
from edge.contracts.documents import parse_json
from edge.contracts.errors import PolarpulseError
from edge.contracts.manifest import INPUT_CODES_PER_UNIT
from host.training.models import ARCHITECTURE, WEIGHTS
from host.training.networks import Model
from host.training.tf_import import keras, silenced, tf

_CALIBRATED_AT_ONCE = 64


def to_tflite(model: Model, source: str, calibration: Sequence[NDArray[Any]] | None = None) -> bytes:
    """A float model or, given typical inputs, one that is all int8 and takes the node's codes."""
    with silenced():
        converter = tf.lite.TFLiteConverter.from_keras_model(_for_xnnpack(model))
        if calibration is not None:
            samples = [_spanning_all_codes(values) for values in calibration]
            named = list(zip(model.inputs, samples, strict=False))
            feeds = [
                {tensor.name: values[at : at + _CALIBRATED_AT_ONCE] for tensor, values in named}
                for at in range(0, len(samples[0]), _CALIBRATED_AT_ONCE)
            ]
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.representative_dataset = lambda: feeds
            converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
            converter.inference_input_type = converter.inference_output_type = tf.int8
        try:
            return bytes(converter.convert())
        except Exception as error:  # The converter's errors share no narrower type.
            raise PolarpulseError(
                f"{source}: TensorFlow cannot convert this network; build it from convolutions, pooling and "
                f"dense layers ({' '.join(str(error).split()):.120})"
            ) from None


def _for_xnnpack(model: Model) -> Model:
    """Keras computes a reshape's target, and a dilated convolution, in operators that it does not take."""

    def call(layer: Any, *arguments: Any, **options: Any) -> Any:
        result = layer(*arguments, **options)
        if isinstance(layer, keras.layers.Reshape | keras.layers.Flatten) and all(result.shape[1:]):
            return keras.ops.reshape(arguments[0], (-1, *result.shape[1:]))
        if type(layer) is keras.layers.Conv2D and max(layer.dilation_rate) > 1:
            weights = layer.get_weights()
            return keras.layers.Lambda(lambda x: _dilated(layer, x, *weights), result.shape[1:])(arguments[0])
        return result

    return keras.models.clone_model(model, clone_function=lambda layer: layer, call_function=call)


def _dilated(layer: Any, x: Any, kernel: NDArray[Any], bias: NDArray[Any] | None = None) -> Any:
    x = tf.nn.conv2d(x, kernel, 1, layer.padding.upper(), dilations=layer.dilation_rate)
    return layer.activation(x if bias is None else tf.nn.bias_add(x, bias))


def _spanning_all_codes(values: Any) -> Any:
    """The converter scales an input by the extremes that it sees. These give steps of 1/127 about zero."""
    values = np.array(values, np.float32)
    values.flat[values.argmin()] = -128 / INPUT_CODES_PER_UNIT
    values.flat[values.argmax()] = 1
    return values


def pack_keras(model: Model) -> dict[str, bytes]:
    def without_addresses(table: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in table.items() if key != "shared_object_id"}

    architecture = json.loads(model.to_json(), object_hook=without_addresses)
    weights = io.BytesIO()
    np.savez(weights, *model.get_weights())
    return {ARCHITECTURE: json.dumps(architecture).encode(), WEIGHTS: weights.getvalue()}


def unpack_keras(bundle: Bundle) -> Model:
    architecture, weights = bundle.member(ARCHITECTURE), bundle.member(WEIGHTS)
    try:
        arrays = unpack_arrays(weights, MAX_BUNDLE_BYTES)
        with silenced():
            model = keras.saving.deserialize_keras_object(parse_json(architecture), safe_mode=True)
            model.set_weights(list(arrays.values()))
    except Exception as error:
        raise unreadable(bundle.source, error) from None
    return model


def unreadable(source: object, error: Exception) -> PolarpulseError:
    """Keras raises errors of many types for a model that it cannot load, some of them pages long."""
    return PolarpulseError(f"{source}: Keras cannot load this model: {' '.join(str(error).split()):.200}")
