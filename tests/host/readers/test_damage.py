"""Whatever a file holds, it is read or refused in one line."""

import warnings
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import load_instrument
from host.readers.recordings import describe_lab_recording
from tests.host.readers.formats.test_text import PAIR, TABLES
from tests.host.readers.lab_files import RIG, WRITERS, counts, options, values

EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 8), st.binary(max_size=8)), min_size=1, max_size=3)
WORDS = [
    *(
        "",
        "0",
        "1",
        "2",
        "-1.5",
        "1,5",
        "1,000",
        "1e999",
        "1e-320",
        "nan",
        "9" * 25,
        '"',
        "#",
        "True",
        "12:00:01",
    ),
    *(
        "id",
        "time",
        "t (ms)",
        "fwd",
        "side",
        "V",
        "(mV)",
        "Increment",
        "fs=1",
        "dt",
        "Units",
        "Source",
        "X_Value",
    ),
    *("Record Length", "LabVIEW Measurement", "Delta_X", "\u0663", "\xb2"),
]


def survives(path, rig):
    for attempt in (lambda: describe_lab_recording(path), lambda: values(path, rig)):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", RuntimeWarning)
                attempt()
            message = str(path.parent)
        except PolarpulseError as error:
            message = str(error)
        assert message.startswith(str(path.parent))
        assert len(message.splitlines()) == 1


def edited(content, edits):
    content = bytearray(content)
    for place, removed, added in edits:
        # Headers come first, and hold most of what can go wrong.
        start = int(place**2 * len(content))
        content[start : start + (len(added) if removed % 2 else removed)] = added
    return bytes(content)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    for name, write in WRITERS.items():
        write(folder / name, counts(30))
    return {name: (folder / name).read_bytes() for name in WRITERS}


@settings(max_examples=200)
@given(st.sampled_from(list(WRITERS)), EDITS)
def test_a_damaged_file(tmp_path, originals, name, edits):
    (tmp_path / name).write_bytes(edited(originals[name], edits))
    survives(tmp_path / name, RIG)


@settings(max_examples=60)
@given(st.sampled_from(list(TABLES)), EDITS)
def test_a_damaged_export(tmp_path, name, edits):
    content = TABLES[name]
    (tmp_path / "a.csv").write_bytes(edited(content.encode() if isinstance(content, str) else content, edits))
    survives(tmp_path / "a.csv", PAIR)


@settings(max_examples=150)
@given(
    st.lists(st.lists(st.sampled_from(WORDS), max_size=6), max_size=6),
    st.sampled_from(",;\t "),
    st.integers(1, 9),
)
def test_any_table(tmp_path, rows, separator, repeats):
    lines = [separator.join(row) for row in rows]
    (tmp_path / "a.txt").write_text("\n".join(lines + lines[-2:] * repeats), "utf-8")
    survives(tmp_path / "a.txt", PAIR)


@given(EDITS)
def test_a_damaged_sidecar_or_instrument(tmp_path, originals, edits):
    (tmp_path / "a.npy").write_bytes(originals["a.npy"])
    sidecar = b'{"axes": ["samples", "channels"], "columns": [3, 2, 1], "gaps": [[5, 1]], "unit": "mV"}'
    (tmp_path / "a.json").write_bytes(edited(sidecar, edits))
    survives(tmp_path / "a.npy", RIG)
    (tmp_path / "rig.toml").write_bytes(edited(b'name = "a"\nsample_rate_hz = 10\nchannels = ["a"]', edits))
    with suppress(PolarpulseError):
        assert load_instrument(tmp_path / "rig.toml").channels


@given(st.text("0123456789.,=e-V skipchanel"))
def test_any_option(typed):
    for key in ("array", "channels", "layout", "unit"):
        with suppress(PolarpulseError):
            assert options(**{key: typed}).origin == "unknown"
