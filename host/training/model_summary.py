"""`host inspect` on a model: its layers and what they cost, read from the TFLite file itself."""

import math
import struct
from pathlib import Path
from typing import Any

from ai_edge_litert import schema_py_generated as schema
from pydantic import create_model

from edge.contracts.archives import unzip
from edge.contracts.bundle import (
    INT8_MODEL,
    MANIFEST,
    MAX_BUNDLE_BYTES,
    Bundle,
    read_packed,
    unpack_archive,
    unpack_bundle,
)
from edge.contracts.documents import parse_json
from edge.contracts.errors import PolarpulseError
from edge.contracts.manifest import BaseManifest
from host.training.models import FLOAT_MODEL, find_model

_CAMERA_KINDS = ("taos", "defocus")
_OPERATORS = {code: name.lower() for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
# For each operator that multiplies by weights, the axis of the weights that counts its outputs.
_OUTPUT_AXIS = {"conv_2d": 0, "fully_connected": 0, "depthwise_conv_2d": -1}
_ELEMENTWISE = ("add", "sub", "mul")


def describe_any_model(name_or_path: str | Path) -> dict[str, Any]:
    """A bundle of pulses, or of a camera method, which may have several networks or none."""
    path = find_model(name_or_path, "pulse")
    packed = read_packed(path)
    table = _listing(packed)
    if (kind := table.get("kind")) not in _CAMERA_KINDS:
        return describe_model(unpack_bundle(packed, str(path)))
    # Each method checks its own sections when it loads a model. Here they are only shown.
    sections: dict[str, Any] = {
        key: (Any, None)
        for key in table
        if key not in BaseManifest.model_fields and key.isidentifier() and key[0] != "_"
    }
    sections |= {"kind": (str, kind), "members": (dict[str, str], {})}
    bundle = unpack_archive(packed, str(path), create_model("Listing", __base__=BaseManifest, **sections))
    networks = {
        name.removesuffix(".tflite"): _network(content, 1, bundle.source)
        for name, content in bundle.members.items()
        if name.endswith(".tflite")
    }
    return {
        "kind": "model",
        "model_kind": kind,
        "model_id": bundle.model_id,
        "origin": table.get("origin"),
        "classes": table.get("classes") or [],
        "networks": networks,
        **{key: sum(network[key] for network in networks.values()) for key in ("parameters", "macs")},
        "training": table.get("training"),
        "results": table.get("results"),
    }


def _listing(packed: bytes) -> dict[str, Any]:
    """The manifest, unchecked. If there is none to read, unpacking the bundle says why."""
    try:
        return dict(parse_json(unzip(packed, MAX_BUNDLE_BYTES)[MANIFEST]))
    except (KeyError, TypeError, ValueError):
        return {}


def describe_model(bundle: Bundle) -> dict[str, Any]:
    """MACs and activations are per pulse. A bundle that int8 failed has only its float form to describe."""
    manifest, is_int8 = bundle.manifest, INT8_MODEL in bundle.members
    content = bundle.member(INT8_MODEL if is_int8 else FLOAT_MODEL)
    return {
        "kind": "model",
        "model_kind": manifest.kind,
        "model_id": bundle.model_id,
        "model_name": manifest.name,
        "precision": "int8" if is_int8 else "float32",
        "origin": manifest.origin,
        "instrument": manifest.instrument.name,
        "channels": list(manifest.instrument.channels),
        "classes": list(manifest.classes),
        "bins": manifest.encoding.framing.bins,
        **_network(content, 1 if is_int8 else 4, bundle.source),
        "training": manifest.training,
        "results": manifest.results,
    }


def _network(content: bytes, value_bytes: int, source: str) -> dict[str, Any]:
    try:
        model = schema.ModelT.InitFromPackedBuf(content)
        layers, graph = _layers(model, value_bytes), model.subgraphs[0]
        first = graph.tensors[graph.inputs[0]]
        shape = (first.shape if first.shapeSignature is None else first.shapeSignature).tolist()
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, struct.error) as error:
        raise PolarpulseError(f"{source}: its network is not a TFLite model ({error})") from None
    return {
        "input_shape": [length if length > 0 else None for length in shape[1:]],
        "layers": layers,
        "parameters": sum(layer["parameters"] for layer in layers),
        "macs": sum(layer["macs"] for layer in layers),
        "memory": {
            "model_bytes": len(content),
            "activation_bytes": max((layer["live_bytes"] for layer in layers), default=0),
        },
    }


def _layers(model: Any, value_bytes: int) -> list[dict[str, Any]]:
    """Each operator's figures. `live_bytes` adds to its output all that it or a later one has yet to read."""
    graph = model.subgraphs[0]
    shapes: list[list[int]] = [
        [] if tensor.shape is None else tensor.shape.tolist() for tensor in graph.tensors
    ]
    sizes = [math.prod(shape) for shape in shapes]
    last_use = {tensor: step for step, operator in enumerate(graph.operators) for tensor in operator.inputs}
    alive, layers = set(graph.inputs), []
    for step, operator in enumerate(graph.operators):
        code = model.operatorCodes[operator.opcodeIndex]
        name = _OPERATORS[max(code.builtinCode, code.deprecatedBuiltinCode)]
        output = operator.outputs[0]
        constants = [tensor for tensor in operator.inputs if tensor >= 0 and tensor not in alive]
        macs = 0
        if name in _OUTPUT_AXIS:
            weights = operator.inputs[1]
            macs = sizes[output] * sizes[weights] // shapes[weights][_OUTPUT_AXIS[name]]
        learns = name in _OUTPUT_AXIS or name in _ELEMENTWISE
        alive |= set(operator.outputs)
        layers.append(
            {
                "type": name,
                "output_shape": shapes[output][1:],
                "parameters": sum(sizes[tensor] for tensor in constants) if learns else 0,
                "macs": macs,
                "activation_bytes": sizes[output] * value_bytes,
                "live_bytes": sum(sizes[tensor] for tensor in alive) * value_bytes,
            }
        )
        alive = {tensor for tensor in alive if last_use.get(tensor, math.inf) > step}
    return layers
