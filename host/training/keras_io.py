"""A Keras network as members of a bundle: its architecture in JSON and its weights in .npz."""

import io
import json
from typing import Any

import numpy as np

from edge.contracts.archives import unpack_arrays
from edge.contracts.bundle import MAX_BUNDLE_BYTES, Bundle
from edge.contracts.documents import parse_json
from edge.contracts.errors import PolarpulseError
from host.training.models import ARCHITECTURE, WEIGHTS
from host.training.networks import Model
from host.training.tf_import import keras, silenced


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
