import io
import json
import struct
import subprocess
import sys

import numpy as np
import pytest
import soundfile

from edge.acquire.effective_instrument import amend
from edge.acquire.pipe import PipeSource
from edge.acquire.recording import open_recording, require_finite
from edge.acquire.source import Gap
from edge.contracts.errors import PolarpulseError
from tests.edge.acquire.delivery import RIG, collect, samples_of

COUNTS = np.random.default_rng(0).integers(0, 127, (1000, 3)).astype(np.int16)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def wav(array=COUNTS, rate=1000, **options):
    soundfile.write(file := io.BytesIO(), array, rate, **{"format": "WAV"} | options)
    return file.getvalue()


def with_data_length(content, length):
    riff_length = min(length + 36, 2**32 - 1)
    return b"RIFF" + struct.pack("<I", riff_length) + content[8:40] + struct.pack("<I", length) + content[44:]


@pytest.fixture
def save(tmp_path):
    def save(name, content, **sidecar):
        path = tmp_path / name
        path.write_bytes(content)
        if sidecar:
            path.with_suffix(".json").write_text(json.dumps(sidecar))
        return path

    return save


@pytest.mark.parametrize("options", [{}, {"format": "WAVEX"}, {"format": "RF64"}, {"endian": "BIG"}])
@pytest.mark.parametrize("bits", [16, 24, 32])
def test_integer_wav_is_counts_at_its_own_depth(save, bits, options):
    top = 2 ** (bits - 1)
    counts = np.random.default_rng(bits).integers(-top, top, (1001, 3)).astype(np.int32)
    path = save("x.WAV", wav(counts << (32 - bits), subtype=f"PCM_{bits}", **options))
    source = open_recording(path, RIG, block_frames=300)
    assert (source.instrument.clip_counts, source.frames) == ((-top, top - 1), 1001)
    np.testing.assert_array_equal(samples_of(collect(source)), counts)


@pytest.mark.parametrize(("subtype", "dtype"), [("FLOAT", "f4"), ("DOUBLE", "f8")])
def test_float_wav_is_exact_and_does_not_clip(save, subtype, dtype):
    values = (COUNTS / 7).astype(dtype)
    source = open_recording(save("x.wav", wav(values, subtype=subtype)), RIG)
    assert source.instrument.clip_counts is None
    np.testing.assert_array_equal(samples_of(collect(source)), values)


def test_eight_bit_wav_keeps_its_unsigned_counts(save):
    source = open_recording(save("x.wav", wav(COUNTS << 8, subtype="PCM_U8")), RIG)
    np.testing.assert_array_equal(samples_of(collect(source)), COUNTS + 128)


@pytest.mark.parametrize("length", [0, 0x7FFFF000 - 4, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF])
def test_a_streaming_header_means_all_that_follows(save, length):
    source = open_recording(save("x.wav", with_data_length(wav(), length)), RIG)
    np.testing.assert_array_equal(samples_of(collect(source)), COUNTS)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(1000, 3), (50, 20, 3)])
@pytest.mark.parametrize("dtype", ["i1", "u1", "<i2", ">i2", "u2", ">i4", "u4", "i8", "f2", "f4", ">f8", "g"])
def test_npy_of_any_type_and_order(save, dtype, shape, order):
    stored = COUNTS[:, [2, 0, 1]].reshape(shape).astype(dtype, order=order)
    source = open_recording(save("x.npy", npy(stored), channels=["c", "a", "b"]), RIG, block_frames=150)
    assert (source.segmented, source.frames) == (len(shape) == 3, 1000)
    blocks = []
    for item in source.items(1):
        block = item.samples if source.segmented else item
        assert block.flags.c_contiguous
        assert block.dtype in map(np.dtype, ("i2", "i4", "f4", "f8"))
        assert len(block) <= 150
        assert not source.segmented or item.offsets.tolist() == list(range(0, len(block) + 1, 20))
        blocks.append(block.copy())
    source.close()
    np.testing.assert_array_equal(np.concatenate(blocks), COUNTS)


def test_a_vector_is_one_channel(save):
    source = open_recording(save("x.npy", npy(COUNTS[:, 0])), amend(RIG, "test", channels=["a"]))
    np.testing.assert_array_equal(samples_of(collect(source)), COUNTS[:, :1])


def test_the_sidecar_gives_gaps_rate_units_and_origin(save):
    sidecar = {"sample_rate_hz": 500, "unit": "mV", "units_per_count": 0.5, "clip_counts": [0, 99]}
    path = save("x.raw", COUNTS.tobytes(), gaps=[[0, 2], [450, 7], [1000, 1]], origin="measured", **sidecar)
    source = open_recording(path, RIG, block_frames=400)
    items = collect(source)
    assert [i if isinstance(i, Gap) else len(i) for i in items] == [Gap(2), 400, 50, Gap(7), 400, 150, Gap(1)]
    np.testing.assert_array_equal(samples_of(items), COUNTS)
    assert (source.instrument, source.origin) == (amend(RIG, "test", **sidecar), "measured")


def test_the_instruments_clipping_levels_hold_only_on_its_own_scale(save):
    rig = amend(RIG, "test", unit="V", units_per_count=0.001, clip_counts=[0, 4095])
    for path, clip in [
        (save("x.npy", npy(COUNTS)), (0, 4095)),
        (save("y.npy", npy(COUNTS / 1e3), unit="V"), None),
    ]:
        source = open_recording(path, rig)
        source.close()
        assert source.instrument.clip_counts == clip


def test_optics_are_compared_by_channel_name_and_by_state(save):
    rig = amend(RIG, "test", optics={"analysers": [0, 135, "lcp"]})
    names = ["c", "a", "b"]
    collect(open_recording(save("x.wav", wav(), channels=names, optics={"analysers": ["lcp", 0, -45]}), rig))
    with pytest.raises(PolarpulseError, match=r"x\.json: optics\.analysers is"):
        open_recording(save("x.wav", wav(), channels=names, optics={"analysers": [0, 135, "lcp"]}), rig)


BAD_FILES = [
    ("x.wav", wav()[:-6], {}, "truncated: .* 6,000 bytes .* 5,994"),
    ("x.wav", wav(format="RF64")[:-600], {}, "truncated"),
    ("x.wav", wav()[:30], {}, "truncated before"),
    ("x.wav", with_data_length(wav(), 600), {}, "covers 600 of 6,000"),
    ("x.wav", wav()[:22] + b"\0\0" + wav()[24:], {}, "damaged WAV header"),
    ("x.wav", wav(subtype="ULAW"), {}, "compressed"),
    ("x.wav", wav(COUNTS[:0]), {}, "no samples"),
    ("x.wav", wav(COUNTS[:, :2]), {}, "has 2 channels but instrument 'rig' has 3"),
    ("x.wav", wav(rate=44100), {}, r'44100 Hz.*x\.json as {"sample_rate_hz": 44100}'),
    ("x.wav", b"time,a,b,c\n0,1,2,3\n", {}, "not a .wav file"),
    ("x.wav", npy(COUNTS), {}, "this is a .npy file"),
    ("x.raw", wav(), {}, "this is a .wav file"),
    ("x.raw", COUNTS.tobytes()[:-2], {}, "not a whole number of frames"),
    ("x.raw", b"", {}, "empty"),
    ("x.mp3", b"abc", {}, "not a kind of recording.*host classify"),
    ("x.npy", npy(COUNTS)[:-1], {}, "truncated"),
    ("x.npy", npy(COUNTS)[:40], {}, "header is truncated"),
    ("x.npy", npy(COUNTS) * 2, {}, "follow its array"),
    ("x.npy", npy(COUNTS.T), {}, "look swapped"),
    ("x.npy", npy(np.zeros((5, 3, 20))), {}, "look swapped"),
    ("x.npy", npy(np.zeros((5, 0, 3))), {}, "no samples"),
    ("x.npy", npy(np.zeros((2, 2, 2, 3))), {}, "its shape is"),
    ("x.npy", npy(COUNTS.astype(object)), {}, "pickled"),
    ("x.npy", npy(COUNTS * 1j), {}, "complex"),
    ("x.npy", npy(COUNTS), {"channels": ["a", "b", "z"]}, "channels are a, b, z"),
    ("x.npy", npy(COUNTS), {"channels": ["a", "b"]}, "x.json has 2"),
    ("x.npy", npy(COUNTS), {"gaps": [[1001, 5]]}, "lies past"),
    ("x.npy", npy(COUNTS), {"optics": {"angles_deg": [90]}}, "1 entries for 3"),
    ("x.npy", npy(COUNTS), {"clip_counts": [5, 1]}, "lowest, highest"),
    ("x.npy", npy(np.zeros((5, 9, 3))), {"gaps": [[1, 5]]}, "already cut"),
]


@pytest.mark.parametrize(("name", "content", "sidecar", "cause"), BAD_FILES, ids=[b[3] for b in BAD_FILES])
def test_bad_files_are_refused_at_opening(save, name, content, sidecar, cause):
    path = save(name, content, **sidecar)
    with pytest.raises(PolarpulseError, match=cause) as refusal:
        open_recording(path, RIG)
    assert str(refusal.value).startswith(str(path.with_suffix("")))
    assert "\n" not in str(refusal.value)


def test_what_is_not_a_file_is_refused(tmp_path):
    with pytest.raises(PolarpulseError, match="not a file"):
        open_recording(tmp_path, RIG)
    with pytest.raises(PolarpulseError, match=r"x\.wav: No such file"):
        open_recording(tmp_path / "x.wav", RIG)


def test_a_file_that_shrinks_is_not_replayed_as_stale_samples(save):
    source = open_recording(save("x.raw", COUNTS.tobytes()), RIG)
    save("x.raw", COUNTS[:10].tobytes())
    with pytest.raises(PolarpulseError, match="shrank"):
        collect(source)


def test_stop_ends_the_replay(save):
    source = open_recording(save("x.raw", COUNTS.tobytes(), gaps=[[500, 1]]), RIG, block_frames=10)
    next(items := source.items(1))
    source.stop()
    assert list(items) == []
    source.close()


@pytest.mark.parametrize(
    ("shape", "value", "message"),
    [((-1, 3), np.nan, "NaN at frame 20001"), ((-1, 100, 3), -np.inf, "infinity at window 200, frame 1")],
)
def test_the_first_sample_that_is_not_finite_is_named(save, shape, value, message):
    samples = np.zeros((30_000, 3), np.float32)
    require_finite(save("x.npy", npy(samples.reshape(shape))), RIG)
    samples[20_001:, 1] = value
    with pytest.raises(PolarpulseError, match=f"x.npy: {message} of channel 'b'"):
        require_finite(save("x.npy", npy(samples.reshape(shape))), RIG)


def test_a_node_refuses_what_only_the_host_would_act_on(save):
    with pytest.raises(PolarpulseError, match="only the host acts on 'columns'"):
        open_recording(save("x.npy", npy(COUNTS), columns=[3, 2, 1]), RIG)


def test_volts_are_not_taken_for_counts(save):
    rig, volts = amend(RIG, "test", unit="V", units_per_count=1e-4), npy(COUNTS * 1e-6)
    with pytest.raises(PolarpulseError, match="would take them for counts"):
        open_recording(save("x.npy", volts), rig)
    assert np.array_equal(
        samples_of(collect(open_recording(save("x.npy", volts, unit="V"), rig))), COUNTS * 1e-6
    )


def test_counts_are_not_taken_for_volts(save):
    volts = amend(RIG, "test", unit="V")
    with pytest.raises(PolarpulseError, match="would take each for 1 V"):
        open_recording(save("x.wav", wav()), volts)
    with pytest.raises(PolarpulseError, match="would take each for 1 V"):
        PipeSource(0, volts)
    source = open_recording(save("y.wav", wav(), unit="count"), amend(volts, "test", units_per_count=1e-4))
    source.close()
    assert (source.instrument.unit, source.instrument.units_per_count) == ("V", 1e-4)


def test_recordings_need_nothing_that_windows_lacks():
    hidden = "import sys; sys.modules.update(dict.fromkeys(['fcntl', 'cython_ext.ring']))"
    subprocess.run([sys.executable, "-c", f"{hidden}; import edge.acquire.recording"], check=True)
