import numpy as np
import pytest

from edge.contracts.bundle import INT8_MODEL, pack_bundle, unpack_bundle
from edge.pulses.network import Network
from host.training import networks
from host.training.batches import choose_recipe
from host.training.candidates import ARCHITECTURES
from host.training.conversion import to_tflite
from host.training.model_summary import describe_model
from host.training.tf_import import keras


@pytest.mark.parametrize(("counts", "is_deep"), [([300, 9000], False), ([50, 2000, 2000], True)])
def test_the_default_network_deepens_only_if_a_typical_class_is_large(counts, is_deep):
    recipe = choose_recipe(np.repeat(np.arange(len(counts)), counts))
    model = networks.compact(networks.Dimensions(32, 1, len(counts), recipe.ample))
    assert ("dense3" in {layer.name for layer in model.layers}) == is_deep


@pytest.mark.parametrize(
    ("name", "operator"),
    [("lenet", "tanh"), ("alexnet", "max_pool_2d"), ("inception", "concatenation"), ("resnet", "add")],
)
def test_a_classic_form_runs_in_int8_as_it_does_in_keras(cut_bundle, name, operator):
    keras.utils.set_random_seed(0)
    bins, rng = ARCHITECTURES[name], np.random.default_rng(0)
    model = getattr(networks, name)(networks.Dimensions(bins, 3, 5))
    codes = [rng.integers(-127, 128, (64, *size), np.int8) for size in ((1, bins, 3), (8,))]
    inputs = [one / np.float32(127) for one in codes]

    int8 = to_tflite(model, name, inputs)

    network, exact = Network(int8, name), np.asarray(model(inputs))
    step, zero = network.output["quantization"]
    assert step * (network(*codes).astype(int) - zero) == pytest.approx(
        exact, abs=0.04 * float(np.ptp(exact))
    )
    assert {tensor["dtype"] for tensor in network._interpreter.get_tensor_details()} <= {np.int8, np.int32}
    anatomy = describe_model(unpack_bundle(pack_bundle(cut_bundle.manifest, {INT8_MODEL: int8}), name))
    weighted = [layer for layer in model.layers if hasattr(layer, "kernel")]
    places = [np.prod(layer.output.shape[1:-1], dtype=int) for layer in weighted]
    assert anatomy["macs"] == np.dot(places, [np.prod(layer.kernel.shape) for layer in weighted])
    assert operator in {layer["type"] for layer in anatomy["layers"]}
