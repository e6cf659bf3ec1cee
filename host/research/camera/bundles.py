"""Bundles of the camera methods: int8 networks that take images. Only converting one needs TensorFlow."""

import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from edge.contracts.bundle import SELF_TEST, Archive, pack_bundle, read_packed, unpack_archive
from edge.contracts.errors import PolarpulseError
from edge.contracts.manifest import BaseManifest
from edge.contracts.sidecar import Origin
from edge.pulses.network import Network, Vectors, self_test
from host.training.models import find_model

_NETWORK_SUFFIX = ".tflite"
_SELF_TEST_IMAGES = 2


class CameraManifest(BaseManifest):
    """Each method narrows `kind`, with a default, and adds sections of its own."""

    origin: Origin
    training: dict[str, Any] = Field(default_factory=dict)
    results: dict[str, Any] = Field(default_factory=dict)
    members: dict[str, str] = Field(default_factory=dict)


M = TypeVar("M", bound=CameraManifest)


class ImageNetwork(Network):
    """An int8 network of one input and any number of outputs, for any size of image that it was built for."""

    def __init__(self, model: bytes, source: str) -> None:
        super().__init__(model, source)
        self.packed = model
        self._runner = self._interpreter.get_signature_runner()
        self._input_name, *_ = self._runner.get_input_details()
        # The converter shuffles the outputs, but numbers their names in the model's order.
        named = sorted(self._runner.get_output_details().items(), key=lambda one: (len(one[0]), one[0]))
        self._output_scales = {name: tensor["quantization"] for name, tensor in named}

    @classmethod
    def convert(cls, model: Any, typical: NDArray[Any], source: str) -> "ImageNetwork":
        """From a Keras model, and a batch of typical inputs. Inputs from -1 to 1 use every code."""
        from host.training.conversion import to_tflite

        return cls(to_tflite(model, source, [typical]), source)

    def run(self, images: NDArray[Any]) -> list[NDArray[np.float32]]:
        """Takes and gives real numbers, as the Keras model did."""
        outputs = zip(self.run_codes(self.codes(images)), self._output_scales.values(), strict=True)
        return [(codes.astype(np.float32) - zero) * np.float32(step) for codes, (step, zero) in outputs]

    def codes(self, images: NDArray[Any]) -> NDArray[np.int8]:
        step, zero = self.inputs[0]["quantization"]
        return np.asarray(np.clip(np.rint(images / np.float32(step)) + zero, -128, 127), np.int8)

    def run_codes(self, codes: NDArray[np.int8]) -> list[NDArray[np.int8]]:
        try:
            outputs = self._runner(**{self._input_name: codes})
        except (RuntimeError, ValueError) as error:
            raise self._failure(error) from None
        return [outputs[name] for name in self._output_scales]


@dataclass(frozen=True)
class CameraModel(Generic[M]):
    """Exists only for a bundle whose networks have passed their self-test on this machine."""

    bundle: Archive[M]
    networks: Mapping[str, ImageNetwork]

    def network(self, name: str = "model") -> ImageNetwork:
        if name not in self.networks:
            raise PolarpulseError(f"{self.bundle.source}: the bundle has no {name}{_NETWORK_SUFFIX}")
        return self.networks[name]


def pack_model(
    manifest: M,
    networks: Mapping[str, tuple[ImageNetwork, NDArray[Any]]],
    members: Mapping[str, bytes] | None = None,
) -> CameraModel[M]:
    """Each network comes with typical inputs, of which the first few become its self-test."""
    contents = dict(members or {})
    vectors: dict[str, Any] = {}
    for name, (network, typical) in networks.items():
        contents[name + _NETWORK_SUFFIX] = network.packed
        vectors[name] = network.codes(typical[:_SELF_TEST_IMAGES])
        vectors |= {f"{name}.{at}": codes for at, codes in enumerate(network.run_codes(vectors[name]))}
    if vectors:
        np.savez(packed := io.BytesIO(), **vectors)
        contents[SELF_TEST] = packed.getvalue()
    return _load_networks(unpack_archive(pack_bundle(manifest, contents), manifest.name, type(manifest)))


def load_camera_model(name_or_path: str | Path, schema: type[M]) -> CameraModel[M]:
    """A file or a shipped model, of the kind that `schema` describes."""
    path = find_model(name_or_path, schema.model_fields["kind"].default)
    return _load_networks(unpack_archive(read_packed(path), str(path), schema))


def _load_networks(bundle: Archive[M]) -> CameraModel[M]:
    networks = {
        name.removesuffix(_NETWORK_SUFFIX): ImageNetwork(content, bundle.source)
        for name, content in bundle.members.items()
        if name.endswith(_NETWORK_SUFFIX)
    }

    def replay(vectors: Vectors) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        for name, network in networks.items():
            for at, codes in enumerate(network.run_codes(vectors[name])):
                yield codes, vectors[f"{name}.{at}"]

    if networks:
        self_test(bundle, replay)
    return CameraModel(bundle, networks)
