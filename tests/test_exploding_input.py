"""Small files that would take great memory, time or depth of stack are refused, and cheaply."""

import io
import struct
import tracemalloc
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest
from scipy.io import savemat

from edge.contracts.archives import MAX_MEMBERS, unpack_arrays
from edge.contracts.bundle import MANIFEST, SELF_TEST, unpack_bundle
from edge.contracts.documents import MAX_DEPTH, parse_json, parse_toml
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import load_instrument
from edge.contracts.sidecar import read_sidecar
from edge.pulses.classifier import Classifier
from edge.runtime.folder import create_node
from edge.updates import rpc
from edge.updates.install import apply_update
from host.readers import table
from host.readers.recordings import describe_lab_recording
from host.training.model_summary import describe_any_model
from host.training.reference_quantifiers import BASELINES, read_baselines
from tests.edge.updates.harness import configure
from tests.support.bundles import variant

ZEROS = bytes(40 << 20)


@contextmanager
def cheaply_refused(cause, most_mb=20):
    tracemalloc.start()
    try:
        with pytest.raises(PolarpulseError, match=cause) as refusal:
            yield
        assert tracemalloc.get_traced_memory()[1] < most_mb << 20
        assert len(str(refusal.value)) < 1000
    finally:
        tracemalloc.stop()


def zipped(members, method=zipfile.ZIP_DEFLATED, claimed=None):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    content = bytearray(packed.getvalue())
    if claimed:
        struct.pack_into("<I", content, content.rfind(b"PK\1\2") + 24, claimed)
    return bytes(content)


def npy(header, values=b""):
    return b"\x93NUMPY\2\0" + struct.pack("<I", len(header)) + header.encode() + values


def described(shape, kind="|i1"):
    return repr({"descr": kind, "fortran_order": False, "shape": shape})


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: zipped({MANIFEST: ZEROS}), "500 times its size"),
        (lambda: zipped({MANIFEST: ZEROS}, claimed=1000), "Bad CRC"),
        (lambda: zipped({MANIFEST: ZEROS}, zipfile.ZIP_BZIP2, claimed=1000), "another method"),
        (lambda: zipped({MANIFEST: "{}"}, claimed=1 << 30), "64 MB allowed"),
        (lambda: zipped(dict.fromkeys(map(str, range(MAX_MEMBERS + 1)), ""), 0), "limit is 10,000"),
        (lambda: zipped({MANIFEST: "[" * 200_000}), "nested more than 64"),
        (lambda: zipped({MANIFEST: '{"results":' * 500 + "1" + "}" * 500}), "nested more than 64"),
        (lambda: zipped({MANIFEST: "[" + "{}," * 1_000_001 + "1]"}), "1,000,000 lists and tables"),
    ],
    ids=range(8),
)
def test_a_bundle(tmp_path, make, cause):
    (path := tmp_path / "a.pulsemodel").write_bytes(make())
    with cheaply_refused(cause):
        unpack_bundle(path.read_bytes(), "odd")
    with pytest.raises(PolarpulseError, match=cause):
        describe_any_model(path)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: npy(described((9 << 20,)), ZEROS[: 9 << 20]), "8 MB allowed"),
        (lambda: npy(described((10**12,))), "not the array"),
        (lambda: npy(described((10**12,), "|V0")), "not the array"),
        (lambda: npy(described((2000, 32, 4)), bytes(2000 * 128)), "1,024 vectors"),
        (lambda: npy("-" * 9000 + "1"), "damaged"),
    ],
    ids=range(5),
)
def test_an_archive_within_a_bundle(make, cause):
    bundle = variant({SELF_TEST: zipped({"shape.npy": make()})})
    with cheaply_refused(f"{SELF_TEST}: .*({cause}|recursion)"):
        Classifier(bundle)


def test_arrays_come_out_as_they_went_in():
    arrays = {"a": np.asfortranarray(np.arange(6.0).reshape(2, 3)), "b": np.array(True)}
    np.savez_compressed(packed := io.BytesIO(), **arrays)
    np.testing.assert_equal(unpack_arrays(packed.getvalue(), 1000), arrays)


def test_a_document_within_a_bundle():
    bundle = variant({BASELINES: b"[" * 200_000})
    with cheaply_refused("baselines.json: it is nested"):
        read_baselines(bundle)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (".".join("a" * 30_000) + "=1", "nested more than 64"),
        ("[" + " . ".join(["'a'", '"\\""'] * 10_000) + "]", "nested more than 64"),
        ("a=" + "[" * 30_000, "nested more than 64"),
        ("a=" + "{a=" * 100 + "1" + "}" * 100, "nested more than 64"),
        ("a=[" + "1," * 250_001 + "]", "250,000 keys and values"),
        ("name=0x" + "f" * 10_000, "name: input should be a valid string"),
        ("a" * 100_000 + "=1", "unknown key"),
    ],
    ids=range(7),
)
def test_settings_by_any_route(tmp_path, text, cause):
    create_node(tmp_path / "node", "seawater")
    (tmp_path / "a.toml").write_text(text)
    with cheaply_refused(cause):
        load_instrument(tmp_path / "a.toml")
    with cheaply_refused(cause):
        configure(tmp_path / "node", settings=text)


def test_a_change_or_a_request(tmp_path):
    create_node(tmp_path, "seawater")
    links = "[" + '{to = "mqtts://localhost"},' * 200 + "]"
    for values, cause in [
        ({".".join("a" * 30_000): "1"}, "so many parts"),
        ({"alerts": "[" * 30_000}, "alerts: input should be"),
        ({"links": links}, "200 links, and the limit is 16"),
    ]:
        with cheaply_refused(cause):
            configure(tmp_path, values)
    with cheaply_refused("nested more than 64"):
        apply_update(tmp_path, "configuration", b"[" * 200_000)
    with cheaply_refused("not one of polarpulse's"):
        rpc.receive(io.BytesIO(b"[" * 200_000 + b"\n"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[" * 200_000, "nested more than 64"),
        ('{"gaps": [' + "0," * 200_000 + "0]}", r"gaps\.0: input should be"),
        ("," * 7_000_001, "7,000,000 values"),
        (f'{{"gaps": [[0, {10**24}]]}}', "more frames than can be counted"),
    ],
    ids=range(4),
)
def test_a_sidecar(tmp_path, text, cause):
    (tmp_path / "a.json").write_text(text)
    # Reading it sets 16 MB aside.
    with cheaply_refused(cause, most_mb=30):
        read_sidecar(tmp_path / "a.wav")


def test_the_limit_of_depth_is_exact():
    for parse, start, depth in ((parse_json, "", MAX_DEPTH), (parse_toml, "a=", MAX_DEPTH - 1)):
        assert parse(start + "[" * depth + "]" * depth)
        with pytest.raises(ValueError, match="nested"):
            parse(start + "[" * (depth + 1) + "]" * (depth + 1))


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("a.npz", lambda path: np.savez_compressed(path, x=np.frombuffer(ZEROS)), "500 times its size"),
        ("a.npz", lambda path: path.write_bytes(zipped({"x.npy": npy(" " * len(ZEROS))})), "damaged"),
        ("a.npz", lambda path: path.write_bytes(zipped({"x.npy": ""}, zipfile.ZIP_LZMA)), "another method"),
        ("a.npy", lambda path: path.write_bytes(npy("-" * 9000 + "1")), "header is truncated or damaged"),
        (
            "a.npy",
            lambda path: path.write_bytes(npy(described((-1, -1)), b"1")),
            "header is truncated or damaged",
        ),
        (
            "a.mat",
            lambda path: savemat(path, {"s": {"x": np.frombuffer(ZEROS)}}, do_compression=True),
            "500 times",
        ),
    ],
    ids=range(6),
)
def test_a_recording(tmp_path, monkeypatch, name, write, cause):
    monkeypatch.setattr(table, "MAX_LOADED_BYTES", 64 << 20)
    write(tmp_path / name)
    # SciPy inflates a whole block of a file to find its variables.
    with cheaply_refused(cause, most_mb=100 if name == "a.mat" else 20):
        describe_lab_recording(tmp_path / name)
