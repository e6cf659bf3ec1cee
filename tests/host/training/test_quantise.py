import numpy as np
import pytest

from edge.contracts.bundle import INT8_MODEL, pack_bundle, read_bundle, unpack_bundle
from edge.contracts.errors import PolarpulseError
from edge.pulses.classifier import Classifier
from host.cli.quantise import quantise
from host.readers.folder import read_data_folder
from host.training.dataset import encode_data, load_dataset
from host.training.encoding import fit_framing, float_inputs
from host.training.evaluation import evaluate, read_data_for
from host.training.model_summary import describe_model
from host.training.models import ARCHITECTURE, FLOAT_MODEL
from host.training.tf_import import keras
from host.training.trainer import quantise_bundle, quantise_keras
from host.training.user_model import UserModel
from tests.host.training.made_up import instrument, instrument_file, write_data, write_windows
from tests.support.commands import refusal

layers = keras.layers
BINS = 24


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    data = write_data(
        tmp_path_factory.mktemp("two"), write_windows, {"round": 400, "skewed": 400}, channels=2
    )
    return read_data_folder(data, instrument(2))


@pytest.fixture(scope="module")
def separator(folder):
    """Weights and a bias that score the second class above zero, found by least squares."""
    pulses = encode_data(folder.path, instrument(2), BINS)
    rows = np.c_[pulses.shape.reshape(len(pulses.labels), -1), np.ones(len(pulses.labels))]
    solution = np.linalg.lstsq(rows, 2.0 * pulses.labels - 1, rcond=1e-2)[0]
    return solution[:-1, None], solution[-1:]


def linear(kernel, bias, activation=None):
    model = keras.Sequential([keras.Input((BINS, 2)), layers.Flatten(), layers.Dense(len(bias), activation)])
    model.set_weights([kernel, bias])
    return model


def saved(model, tmp_path):
    model.save(tmp_path / "mine.keras")
    return tmp_path / "mine.keras"


def test_a_bundle_is_quantised_again_from_its_float_weights(cut_bundle, cut_data):
    again = quantise_bundle(cut_bundle, read_data_for(cut_bundle, cut_data, None))
    assert again.manifest.encoding == cut_bundle.manifest.encoding
    assert again.manifest.results["float"] == cut_bundle.manifest.results["float"]
    assert again.manifest.training["quantised_from"]["model_id"] == cut_bundle.model_id
    assert evaluate(again, cut_data)["balanced_accuracy"] > 0.95


def test_quantising_needs_every_class_and_a_sound_architecture(cut_bundle, cut_data, tmp_path):
    write_data(tmp_path, write_windows, {"flat": 30})
    with pytest.raises(PolarpulseError, match="no folder for round, skewed"):
        quantise_bundle(cut_bundle, read_data_for(cut_bundle, tmp_path, None))
    members = {**cut_bundle.members, ARCHITECTURE: b'{"module": "os", "class_name": "getcwd", "config": {}}'}
    broken = unpack_bundle(pack_bundle(cut_bundle.manifest, members | {INT8_MODEL: b"junk"}), "broken")
    with pytest.raises(PolarpulseError, match="broken: Keras cannot load"):
        quantise_bundle(broken, read_data_for(broken, cut_data, None))
    with pytest.raises(PolarpulseError, match="broken: its network is not a TFLite model"):
        describe_model(broken)


def test_a_users_model_becomes_a_bundle(folder, separator, tmp_path, capsys):
    model, out = saved(linear(*separator, "sigmoid"), tmp_path), tmp_path / "mine.pulsemodel"
    assert "add --instrument" in refusal("host", "quantise", model, folder.path, "--out", out)
    with pytest.raises(PolarpulseError, match="--name takes one line"):
        quantise(model, folder.path, out, name="two\nlines")
    quantise(model, folder.path, out, str(instrument_file(tmp_path, 2)), name="Bøye, summer ")
    assert read_bundle(out).manifest.name == "Bøye, summer"
    assert "optimistic if the network was trained on these recordings" in capsys.readouterr().out
    assert read_bundle(out).manifest.encoding.framing.bins == BINS
    assert evaluate(read_bundle(out), folder.path)["balanced_accuracy"] > 0.97


def test_inputs_that_are_concatenated_keep_the_nodes_scale(folder, separator, tmp_path):
    shape, summary, output = keras.Input((BINS, 2)), keras.Input((6,)), layers.Dense(1)
    flat, wide = layers.Flatten()(shape), layers.Dense(1, bias_initializer=keras.initializers.Constant(3))
    model = keras.Model([shape, summary], output(layers.Concatenate()([flat, summary, wide(flat)])))
    output.set_weights([np.r_[separator[0], np.zeros((7, 1))], separator[1]])
    assert quantise_keras(saved(model, tmp_path), folder).manifest.results["balanced_accuracy"] > 0.97


@pytest.mark.parametrize("route", ["dense", "normalised", "concatenated", "other"])
def test_rewiring_a_users_model_changes_none_of_its_answers(folder, tmp_path, route):
    dataset = load_dataset(folder, fit_framing(folder, BINS))
    pulses, encoding = dataset.split.test, dataset.encoding
    shape_codes, summary_codes = float_inputs(pulses.shape, pulses.summary, encoding)
    natural = summary_codes * encoding.summary_scale + encoding.summary_centre

    keras.utils.set_random_seed(0)
    shape, summary = keras.Input((BINS, 2)), keras.Input((6,))
    features = layers.Flatten()(layers.Conv1D(4, 3, strides=2, activation="relu")(shape))
    scaled = layers.Normalization(mean=natural.mean(axis=0), variance=natural.var(axis=0))(summary)
    side = {
        "dense": layers.Dense(4, activation="tanh", use_bias=False)(summary * 1.0),
        "normalised": layers.Dense(4, activation="relu")(layers.Dropout(0.5)(scaled)),
        "concatenated": scaled,
        "other": layers.ReLU()(scaled),
    }[route]
    joined = layers.Concatenate()([features, side])
    output = (
        layers.Softmax()(layers.Dense(2)(joined)) if route == "other" else layers.Dense(2, "softmax")(joined)
    )
    model = keras.Model([summary, shape], output)

    adapted = UserModel(saved(model, tmp_path), folder).adapted(encoding)
    answers = keras.ops.softmax(adapted([shape_codes, summary_codes]))
    assert np.allclose(answers, model([natural, shape_codes[:, 0]]), atol=1e-3)


def test_when_int8_costs_too_much_the_float_model_is_kept(folder, separator, tmp_path):
    # One unit thousands of times larger than the one that matters leaves that one no int8 codes.
    kernel, bias = separator
    hidden, output = layers.Dense(2, "relu"), layers.Dense(2)
    model = keras.Sequential([keras.Input((1, BINS, 2)), layers.Flatten(), hidden, output])
    hidden.set_weights([np.c_[kernel, np.full_like(kernel, 3e3)], np.r_[bias, 0]])
    output.set_weights([np.array([[0, 1], [0, 0]]), np.array([0.01, 0])])
    out, kept = tmp_path / "m.pulsemodel", tmp_path / "m.float.pulsemodel"

    with pytest.raises(PolarpulseError, match=r"int8 costs \d+\.\d points .* kept as .*m\.float\.pulsemodel"):
        quantise(saved(model, tmp_path), folder.path, out, str(instrument_file(tmp_path, 2)))

    assert not out.exists()
    bundle = read_bundle(kept)
    assert bundle.manifest.results["float"]["balanced_accuracy"] > 0.97
    assert describe_model(bundle)["memory"]["model_bytes"] == len(bundle.members[FLOAT_MODEL])
    with pytest.raises(PolarpulseError, match=r"has no model\.tflite"):
        Classifier(bundle)
    with pytest.raises(PolarpulseError, match=r"m\.float\.pulsemodel: int8 costs.*m\.float-2\.pulsemodel"):
        quantise(kept, folder.path, out)
    assert kept.read_bytes() == bundle.packed


def of(shape, *stack):
    return keras.Sequential([keras.Input(shape), *stack])


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: of((2, BINS), layers.Flatten(), layers.Dense(2)), r"input has the shape \(2, 24\)"),
        (lambda: of((48,), layers.Dense(2)), "input has the shape"),
        (lambda: of((None, 2), layers.GlobalMaxPool1D()), "input has the shape"),
        (lambda: of((BINS, 2), layers.Flatten(), layers.Dense(3)), "has 2 classes"),
        (
            lambda: of((BINS, 2), layers.Flatten(), of((48,), layers.Dense(2, "softmax"))),
            "gives probabilities",
        ),
        (lambda: of((BINS, 2), layers.Lambda(lambda x: x[:, 0])), "Keras cannot load"),
        (lambda: of((BINS, 2), layers.LSTM(2)), "cannot convert"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(folder, tmp_path, build, cause):
    with pytest.raises(PolarpulseError, match=rf"mine\.keras: .*{cause}"):
        quantise_keras(saved(build(), tmp_path), folder)


def test_a_model_with_its_classes_in_another_order_is_refused(folder, separator, tmp_path):
    kernel, bias = separator
    with pytest.raises(PolarpulseError, match=r"no better than chance.*in the order round, skewed"):
        quantise_keras(saved(linear(-kernel, -bias), tmp_path), folder)


def test_a_missing_or_damaged_keras_file_is_refused(folder, tmp_path):
    with pytest.raises(PolarpulseError, match="no such file"):
        quantise_keras(tmp_path / "mine.keras", folder)
    (tmp_path / "mine.keras").write_text("junk")
    with pytest.raises(PolarpulseError, match="Keras cannot load"):
        quantise_keras(tmp_path / "mine.keras", folder)
