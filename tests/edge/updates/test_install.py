import io
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge.contracts.bundle import MAX_BUNDLE_BYTES, read_bundle, unpack_bundle
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import TriggerSettings, load_instrument
from edge.contracts.optics import Optics
from edge.pulses.classifier import pack_self_test
from edge.updates.install import apply_update, install_model
from edge.updates.version_store import installed_model_id, read_installed_model, read_ledger
from tests.support.bundles import SEAWATER_MODEL, variant

STORED = read_bundle(SEAWATER_MODEL)


def rezipped(**changes):
    with zipfile.ZipFile(SEAWATER_MODEL) as archive:
        members = {name: archive.read(name) for name in archive.namelist()} | changes
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            if content is not None:
                archive.writestr(name, content)
    return packed.getvalue()


def manifest_with(**changes):
    return {"manifest.json": json.dumps(STORED.manifest.model_dump() | changes)}


def trained_on(**changes):
    return variant(instrument=load_instrument("seawater").model_copy(update=changes))


def wrong_answers():
    with np.load(io.BytesIO(STORED.members["selftest.npz"])) as vectors:
        return pack_self_test(vectors["shape"], vectors["summary"], vectors["logits"][::-1])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"manifest.json": None}, "has no manifest.json"),
        ({"manifest.json": "{"}, "damaged: manifest.json"),
        ({"model.tflite": b"other"}, "'model.tflite' does not match"),
        ({"model.tflite": None}, "'model.tflite' does not match"),
        ({"../extra": b""}, "'../extra' does not match"),
        (manifest_with(format_version=3), "format 3 is newer"),
        (manifest_with(kind="image"), "kind 'image', which .* needs one of kind 'pulse'"),
        (manifest_with(classes=["a", "unknown"]), "classes must differ"),
        (manifest_with(instrument=load_instrument("aerosol").model_dump()), "must scale 20 summary values"),
    ],
)
def test_a_bundle_must_match_its_manifest(changes, cause):
    with pytest.raises(PolarpulseError, match=f"^sent: .*{cause}"):
        unpack_bundle(rezipped(**changes), "sent")


def test_an_oversized_bundle_is_refused_before_it_is_unpacked():
    for packed in (bytes(MAX_BUNDLE_BYTES + 1), rezipped(padding=bytes(MAX_BUNDLE_BYTES))):
        with pytest.raises(PolarpulseError, match="larger than the 64 MB"):
            unpack_bundle(packed, "sent")


@given(st.integers(0, len(STORED.packed) - 1), st.integers(1, 255), st.booleans())
def test_any_damage_is_refused_or_harmless(at, flipped, cut_short):
    packed = bytearray(STORED.packed)
    packed[at] ^= flipped
    try:
        bundle = unpack_bundle(bytes(packed[:at] if cut_short else packed), "sent")
    except PolarpulseError:
        return
    assert (bundle.model_id, bundle.members) == (STORED.model_id, STORED.members)


@pytest.mark.parametrize(
    ("make_bundle", "cause"),
    [
        (lambda: trained_on(channels=("p45", "p0", "lcp", "rcp")), "another instrument.* channels"),
        (lambda: trained_on(optics=Optics(wavelength_nm=633)), "optics.wavelength_nm = 633"),
        (lambda: trained_on(unit="count"), "unit 'count'"),
        (lambda: trained_on(trigger=TriggerSettings(polarity="negative")), "negative pulses"),
        (lambda: variant({"model.tflite": b"no network"}), "does not run"),
        (lambda: variant(classes=("a", "b")), "do not fit its manifest"),
        (lambda: variant({"selftest.npz": b"no vectors"}), "damaged: selftest.npz"),
        (lambda: variant({"selftest.npz": wrong_answers()}), "failed its self-test"),
    ],
)
def test_a_refused_model_changes_nothing(node, make_bundle, cause):
    install_model(node, STORED)
    before = sorted(node.rglob("*"))
    with pytest.raises(PolarpulseError, match=f"^variant.pulsemodel: .*{cause}"):
        install_model(node, make_bundle())
    assert (sorted(node.rglob("*")), installed_model_id(node)) == (before, STORED.model_id)


def test_rate_name_and_convertible_units_may_differ(node):
    bundle = trained_on(name="bench", sample_rate_hz=50_000, unit="mV", optics=Optics(incident=-135))
    install_model(node, bundle)
    assert read_installed_model(node, installed_model_id(node)).packed == bundle.packed


def test_a_stored_model_must_be_the_one_named(node):
    install_model(node, STORED)
    (node / "models" / f"{STORED.model_id}.pulsemodel").write_bytes(variant(name="other").packed)
    with pytest.raises(PolarpulseError, match="not this one"):
        read_installed_model(node, STORED.model_id)


def stored_ids(node):
    return {path.stem for path in (node / "models").iterdir()}


def test_rolling_back_goes_back_one_at_a_time_and_stops(node):
    first, second = variant(name="first"), variant(name="second")
    # Sending a model twice does not make it its own predecessor.
    for bundle in (first, second, second):
        apply_update(node, "model", bundle.packed)
    outcome = apply_update(node, "rollback", b"model")
    assert (outcome.previous_id, outcome.standing.id) == (second.model_id, first.model_id)
    assert f"{second.model_id} was rolled back: on request" in str(outcome.standing)
    with pytest.raises(PolarpulseError, match="no earlier model"):
        apply_update(node, "rollback", b"model")
    with pytest.raises(PolarpulseError, match="no such update"):
        apply_update(node, "rollback", b"firmware")
    assert stored_ids(node) == {installed_model_id(node)} == {first.model_id}


def test_nothing_is_rolled_back_onto_a_damaged_model(node):
    install_model(node, STORED)
    install_model(node, second := variant(name="second"))
    (node / "models" / f"{STORED.model_id}.pulsemodel").write_bytes(b"")
    with pytest.raises(PolarpulseError, match=r"no earlier model.*damaged"):
        apply_update(node, "rollback", b"model")
    assert installed_model_id(node) == second.model_id


def test_racing_installers_take_turns_and_leave_two_bundles(node):
    (node / "models").mkdir()
    (node / "models" / "mine.pulsemodel").write_bytes(b"the user's own")
    (node / "models" / f".0badf00d.{STORED.model_id}.pulsemodel").write_bytes(b"left by a power cut")
    bundles = [variant(name=str(number)) for number in range(8)]
    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(lambda bundle: install_model(node, bundle), bundles))
    history = read_ledger(node).model
    assert len({outcome.previous_id for outcome in outcomes}) == history.revision == 8
    assert stored_ids(node) == {"mine", history.versions[0].id, history.versions[1].id}
