import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
from nptdms import ChannelObject, TdmsFile, TdmsWriter

from edge.acquire.effective_instrument import amend
from edge.contracts.errors import PolarpulseError
from host.readers import array_picker, table
from host.readers.folder import recordings_in
from host.readers.formats import tdms
from host.readers.recordings import describe_lab_recording, open_lab_recording
from tests.host.readers import lab_files
from tests.host.readers.lab_files import NAMES, RATE_HZ, RIG, WRITERS, counts, options, resolved, values
from tests.support.signals import Found

COUNTS = counts()
CUT = COUNTS.reshape(12, 500, 3) * np.random.default_rng(0).integers(1, 9, (12, 1, 1), np.int16)
VOLTS = amend(RIG, "test", unit="V", units_per_count=1e-4, clip_counts=(-2000, 2000))
UNTIMED = ("a.npy", "wide.npy", "a.raw", "turns.tdms", "numbered.csv", "a.dat", "r.txt")


def refusal(path, rig=RIG, **given):
    with pytest.raises(PolarpulseError) as caught:
        values(path, rig, **given)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_samples_rate_and_particles(tmp_path, name):
    WRITERS[name](path := tmp_path / name, COUNTS)
    assert np.array_equal(values(path), COUNTS)
    described = describe_lab_recording(path, RIG if name in ("a.raw", "groups.h5") else None)
    assert (described["samples"], len(described["channels"])) == (len(COUNTS), 3)
    source = open_lab_recording(path, RIG)
    found, expected = Found(source.instrument, source.items(1)), Found(RIG, COUNTS)
    source.close()
    assert len(found) == 12
    assert all(
        np.array_equal(getattr(found, key), getattr(expected, key))
        for key in ("centre_s", "heights", "flags")
    )
    if name not in UNTIMED:
        assert described["sample_rate_hz"] == RATE_HZ
        slower = amend(RIG, "test", sample_rate_hz=40_000)
        assert "says 50000 Hz but instrument 'rig' says 40000 Hz" in refusal(path, slower)
        assert resolved(path, slower, rate=45_000).sample_rate_hz == 45_000


@pytest.mark.parametrize("name", ["a.tdms", "turns.tdms", "interleaved.tdms"])
def test_tdms_pieces_too_large_for_the_library_are_read_in_slices(tmp_path, monkeypatch, name):
    monkeypatch.setattr(tdms, "MAX_CHUNK_BYTES", 100)
    monkeypatch.setattr(tdms, "_SLICE_BYTES", 700)
    WRITERS[name](tmp_path / name, COUNTS)
    assert np.array_equal(values(tmp_path / name), COUNTS)


@pytest.mark.parametrize("largest", [100, 1 << 20])
def test_tdms_scaling_is_applied(tmp_path, monkeypatch, largest):
    monkeypatch.setattr(tdms, "MAX_CHUNK_BYTES", largest)
    scale = {"Scale_Type": "Linear", "Linear_Slope": 1e-4, "Linear_Y_Intercept": 1.0}
    scale = {f"NI_Scale[0]_{key}": value for key, value in scale.items()}
    lab_files.tdms(tmp_path / "a.tdms", COUNTS, unit_string="Volts", NI_Number_Of_Scales=1, **scale)
    assert np.allclose(values(tmp_path / "a.tdms", VOLTS), 1 + 1e-4 * COUNTS)


def test_tdms_groups_rates_and_truncation(tmp_path):
    lab_files.tdms(path := tmp_path / "a.tdms", COUNTS, names=[f"Dev1/ai{k}" for k in range(3)])
    with TdmsWriter(path, "a") as writer:
        writer.write_segment([ChannelObject("Slow", "temperature", np.ones(200), {"wf_increment": 0.1})])
    assert "'Run' (3 channels of 6,000), 'Slow/temperature' (200,); choose one" in refusal(path)
    assert np.array_equal(values(path, array="Run"), COUNTS)
    path.write_bytes(path.read_bytes()[:-50])
    assert np.array_equal(values(path, array="Run"), COUNTS)


@pytest.mark.parametrize("largest", [100, tdms.MAX_CHUNK_BYTES])
@pytest.mark.parametrize(
    ("name", "lost_bytes", "rows"),
    [("a.tdms", 0, 6000), ("a.tdms", 501, 5749), ("a.tdms", 2500, 5000), ("interleaved.tdms", 7, 5998)],
)
def test_an_unfinished_tdms_file_is_read_as_far_as_every_channel_goes(
    tmp_path, monkeypatch, capsys, largest, name, lost_bytes, rows
):
    monkeypatch.setattr(tdms, "MAX_CHUNK_BYTES", largest)
    WRITERS[name](path := tmp_path / name, COUNTS)
    content = bytearray(path.read_bytes())
    if not lost_bytes:
        start = content.rfind(b"TDSm")
        content[start + 12 : start + 20] = b"\xff" * 8
    path.write_bytes(content[: len(content) - lost_bytes])
    assert np.array_equal(values(path), COUNTS[:rows])
    resolved(path)
    assert capsys.readouterr().err.count("is unfinished") == 1
    described = describe_lab_recording(path)
    assert described["samples"] == rows
    assert "unfinished" in described["notes"][0]


def test_several_arrays_are_listed_and_chosen_by_name(tmp_path):
    scipy.io.savemat(path := tmp_path / "a.mat", {"raw": COUNTS, "smooth": COUNTS // 2})
    assert "'raw' (6000, 3), 'smooth' (6000, 3); choose one, as with --array raw" in refusal(path)
    assert "has no signal 'x'" in refusal(path, array="x")
    assert "not vectors of one length" in refusal(path, array="raw,smooth")
    assert np.array_equal(values(path, array="smooth"), COUNTS // 2)


@pytest.mark.parametrize(
    ("key", "names"),
    [
        ("chan_names", NAMES[::-1]),
        ("photodiodes", NAMES[::-1]),
        ("channel", "depol;side;fwd"),
        ("channels", '["depol", "side", "fwd"]'),
    ],
)
def test_names_beside_an_array_are_found_however_they_are_saved(tmp_path, key, names):
    np.savez(tmp_path / "a.npz", x=COUNTS[:, ::-1], **{key: names})
    assert np.array_equal(values(tmp_path / "a.npz"), COUNTS)


def test_the_cells_and_structs_of_a_matlab_7_3_file_are_searched(tmp_path):
    with h5py.File(path := tmp_path / "a.mat", "w", userblock_size=512) as file:
        vectors = [file.create_dataset(f"#refs#/{k}/data", data=COUNTS.T[k : k + 1]) for k in range(3)]
        file["ch/data"] = np.array([[each.ref for each in vectors]], h5py.ref_dtype)
    lab_files.sign_as_matlab(path)
    joined = "ch(1)/data,ch(2)/data,ch(3)/data"
    assert f"say which are fwd, side, depol, in that order, as with --array '{joined}'" in refusal(path)
    assert np.array_equal(values(path, array=joined), COUNTS)
    with h5py.File(path, "a") as file:
        file["cells"] = np.array([[file[f"#refs#/{k}"].ref for k in range(3)]], h5py.ref_dtype)
        file["cells"].attrs["MATLAB_class"] = "cell"
    assert np.array_equal(values(path, array="cells/1/data,cells/2/data,cells/3/data"), COUNTS)


def test_vectors_in_groups_of_their_own_can_be_joined(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        for k in range(3):
            file[f"Channel {k}/Data"] = COUNTS[:, k]
            file[f"Channel {k}"].attrs.update(XInc=2e-5, YInc=1e-4 * (k + 1), YUnits="Volt")
    names = ",".join(f"Channel {k}/Data" for k in range(3))
    assert np.allclose(values(path, array=names), COUNTS * [1e-4, 2e-4, 3e-4])
    with h5py.File(path, "a") as file:
        file["Channel 1"].attrs["XInc"] = 1e-5
    assert "differ in rate" in refusal(path, array=names)


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".mat"])
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)])
def test_cut_pulses_are_read_rightly_or_the_layout_is_asked_for(tmp_path, suffix, order):
    path, stored = tmp_path / f"a{suffix}", CUT.transpose(order).copy()
    {".npy": np.save, ".npz": np.savez, ".mat": lambda path, x: scipy.io.savemat(path, {"x": x})}[suffix](
        path, stored
    )
    layout = ",".join(("pulses", "samples", "channels")[axis] for axis in order)
    assert np.array_equal(values(path, layout=layout), CUT.reshape(-1, 3))
    if order == (0, 1, 2) or (order == (0, 2, 1) and suffix != ".mat"):
        assert np.array_equal(values(path), CUT.reshape(-1, 3))
    elif (suffix, order) != (".npy", (1, 0, 2)):
        assert layout in refusal(path)


def test_a_matrix_of_one_channels_pulses_is_asked_about(tmp_path):
    np.save(path := tmp_path / "a.npy", CUT[..., 0])
    rig = amend(RIG, "test", channels=["fwd"])
    assert "pulses,samples" in refusal(path, rig)
    assert describe_lab_recording(path, rig, options(layout="pulses,samples"))["windows"] == 12


@pytest.mark.parametrize("offsets", [[0, 2500, 6000], list(range(0, 6001, 50))])
def test_offsets_cut_a_matrix_into_pulses(tmp_path, offsets):
    np.savez(path := tmp_path / "a.npz", x=COUNTS, offsets=offsets)
    assert describe_lab_recording(path)["windows"] == len(offsets) - 1
    np.savez(path, x=COUNTS, offsets=[0, 9, 8, 50, 6000])
    assert "must rise from 0" in refusal(path)


def test_a_raw_file_has_the_layout_that_is_stated(tmp_path):
    (path := tmp_path / "a.bin").write_bytes(b"RG01" + bytes(7) + COUNTS.T.astype(">f4").tobytes())
    assert "a Rigol file" in refusal(path)
    assert "not a whole number of frames" in refusal(path, layout="float32,skip=10")
    assert np.array_equal(values(path, layout="float32,big-endian,skip=11,channels,samples"), COUNTS)
    with pytest.raises(PolarpulseError, match="--layout int16,channels=4"):
        describe_lab_recording(path, None, options())


@pytest.mark.parametrize("kind", ["float32", "float64"])
def test_raw_floats_are_not_taken_for_int16(tmp_path, kind):
    (COUNTS * 1.1e-4).astype(kind).tofile(path := tmp_path / "a.raw")
    assert f"--layout {kind}" in refusal(path)
    (COUNTS // 8 + 16_000).tofile(path)
    assert np.array_equal(values(path), COUNTS // 8 + 16_000)


@pytest.mark.parametrize(
    ("names", "outcome"),
    [
        (["DEPOL", "Fwd (V)", "side_mV"], "depol fwd side"),
        (["CH1", "CH2", "CH4"], "fwd side depol"),
        (["Kanal A", "Kanal B", "Kanal C"], "fwd side depol"),
        (["CH2", "CH1", "CH3"], "out of order"),
        (["side", "CH2", "CH3"], "no column for channel 'fwd'"),
        (["red", "green", "blue"], "--channels red,green,blue"),
    ],
)
def test_channels_go_by_name_and_by_position_only_if_names_say_nothing(tmp_path, names, outcome):
    pd.DataFrame(COUNTS, columns=names).to_parquet(path := tmp_path / "a.parquet")
    if set(outcome.split()) == set(NAMES):
        assert np.array_equal(
            values(path, unit="count"), COUNTS[:, [outcome.split().index(name) for name in NAMES]]
        )
    else:
        assert outcome in refusal(path)
        assert np.array_equal(values(path, channels=f"{names[2]},1,2"), COUNTS[:, [2, 0, 1]])


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"channels": "1,1,2"}, "one channel twice"),
        ({"channels": "1,2"}, "choose one for each"),
        ({"channels": "1,2,9"}, "has no channel '9'"),
        ({"array": "x"}, "'array' does not apply"),
        ({"layout": "samples,pulses,channels"}, "3 axes were named"),
        ({"layout": "channels"}, "axes must name samples"),
        ({"layout": "sideways"}, "is not one of"),
        ({"unit": "5"}, "is no unit"),
        ({"rate": 0}, "greater than 0"),
    ],
)
def test_an_option_that_cannot_be_followed_is_refused(tmp_path, given, cause):
    np.save(tmp_path / "a.npy", COUNTS)
    assert cause in refusal(tmp_path / "a.npy", **given)


def test_a_sidecar_names_channels_and_places_gaps(tmp_path):
    lab_files.tdms(path := tmp_path / "a.tdms", COUNTS, names=["x1", "x2", "x3"])
    path.with_suffix(".json").write_text(
        '{"channels": ["depol", "side", "fwd"], "gaps": [[1000, 7], [1500, 3]]}'
    )
    assert np.array_equal(values(path), COUNTS[:, ::-1])
    source = open_lab_recording(path, RIG)
    assert [getattr(item, "frames", None) or len(item) for item in source.items(1)][:5] == [
        1000,
        7,
        500,
        3,
        500,
    ]
    source.close()


def test_volts_are_converted_and_not_scaled_again(tmp_path):
    table = pd.DataFrame(COUNTS * [1e-4, 0.1, 1e-4], columns=["fwd (V)", "side (mV)", "depol (V)"])
    table.to_parquet(path := tmp_path / "a.parquet")
    for rig in (RIG, VOLTS, resolved(path, VOLTS)):
        assert resolved(path, rig).unit == "V"
        assert np.allclose(values(path, rig), COUNTS * 1e-4)
    assert resolved(path, VOLTS).clip_counts == pytest.approx((-0.2, 0.2))


def test_volts_and_counts_are_not_confused(tmp_path):
    np.save(volts := tmp_path / "volts.npy", COUNTS * 1e-4)
    assert "--unit V" in refusal(volts, VOLTS)
    assert np.allclose(values(volts, VOLTS, unit="V"), COUNTS * 1e-4)
    assert np.allclose(values(volts, VOLTS, unit="count"), COUNTS * 1e-8)
    for name in ("a.wav", "a.csv"):
        WRITERS[name](tmp_path / name, COUNTS)
        assert "would take each for 1 V" in refusal(tmp_path / name, amend(RIG, "test", unit="V"))
        assert np.allclose(values(tmp_path / name, amend(RIG, "test", unit="V"), unit="1e-4V"), COUNTS * 1e-4)
    lab_files.tdms(tmp_path / "a.tdms", COUNTS, unit_string="Volts")
    assert "large integers and no scale" in refusal(tmp_path / "a.tdms")


def test_the_words_around_an_array_give_its_rate_and_unit(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["trace_mV"], file["pump/rate"], file["dt"] = COUNTS[:, 0] / 7, 3.0, 0.02
        file["dt"].attrs["units"] = "ms"
    described = describe_lab_recording(path, amend(RIG, "test", channels=["fwd"]))
    assert (described["rate_source"], described["sample_rate_hz"], described["unit"]) == (
        "its 'dt'",
        RATE_HZ,
        "mV",
    )


def test_a_hole_in_parquet_is_named(tmp_path):
    table = pd.DataFrame(COUNTS, columns=NAMES).astype("Int16")
    table.loc[5000, "side"] = None
    table.to_parquet(tmp_path / "a.parquet")
    assert "row 5,001: column 'side' is empty" in refusal(tmp_path / "a.parquet")


def test_pickles_are_never_loaded(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([{}, {}]))
    assert "only x (pickled objects" in refusal(tmp_path / "a.npz")


def test_what_is_past_a_limit_is_refused_before_it_is_read(tmp_path, monkeypatch):
    def declared(shape):
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file.create_dataset("x", shape, "i2", chunks=True)[(0,) * len(shape)] = 1
        return tmp_path / "a.h5"

    assert "limit is 64 channels" in refusal(declared((10**9, 65)))
    assert "limit of 64 channels" in refusal(declared((99, 99, 99)))
    assert "limit is 1,024" in refusal(declared((10**9, 2000)), layout="samples,channels")
    assert "over 1,000,000 rows" in refusal(declared((1000, 10**8, 3)), layout="pulses,samples,channels")
    with pytest.raises(PolarpulseError, match="65 channels, and the limit is 64"):
        describe_lab_recording(declared((10**9, 65)), None, options(layout="samples,channels"))
    np.savez(tmp_path / "a.npz", x=COUNTS, y=[1], z=[2])
    monkeypatch.setattr(table, "MAX_LOADED_BYTES", 1000)
    assert "must be loaded whole" in refusal(tmp_path / "a.npz")
    monkeypatch.setattr(array_picker, "MAX_ARRAYS", 2)
    assert "over 2 arrays" in refusal(tmp_path / "a.npz")


# Channels, samples, hertz and the first sample of the first channel; or the reason for refusing.
REAL = {
    "csv_picoscope/Hysterese.csv": (2, 7817, 390_625, 0.00012207),
    "csv_picoscope/PicoScopeData.txt": (2, 50, 381.4697, 2.986236),
    "csv_rigol/DS1052E.csv": (2, 8192, 5e8, 1.72),
    "csv_rigol/DS1054Z-A.csv": (4, 1200, 2e9, 3.28),
    "csv_rigol/DS1102E-D.csv": (2, 600, 5e5, -1.28),
    "csv_rigol/DS2072A-1.csv": (2, 1400, 2e5, 0.024),
    "lvm/multi_time_column.lvm": (2, 3, 51_200, -0.035229),
    "lvm/no_decimal_separator.lvm": (3, 4, 4000, -0.008807),
    "lvm/short.lvm": (2, 10, 25_600, 0.914018),
    "lvm/short_new_line_end.lvm": (2, 10, 25_600, 0.914018),
    "lvm/with_comments.lvm": "not evenly spaced",
    "lvm/with_empty_fields.lvm": (3, 7, 1000, -0.011923),
    "mat_v5/test3dmatrix_6.5.1_GLNX86.mat": "which axis is time",
    "mat_v5/testdouble_7.4_GLNX86.mat": (1, 9, None, 0),
    "mat_v5/testmatrix_6.1_SOL2.mat": "which axis is time",
    "mat_v5/testmulti_7.4_GLNX86.mat": "several arrays: 'a' .3, 5., 'theta'",
    "mat_v5/teststruct_7.4_GLNX86.mat": "holds no signal",
    "mat_v73/testfile1.mat": "several arrays",
    "mat_v73/testfile12.mat": "holds no signal",
    "tdms/Digital_Input.tdms": (1, 20_000, 2000, 0),
    "tdms/raw1.tdms": (7, 2000, 50_000, -0.18402661),
    "tdms/raw_timestamps.tdms": (1, 128, 1000, 0),
    "wav/test-44100Hz-2ch-32bit-float-le.wav": (2, 441, 44_100, 0),
    "wav/test-48000Hz-2ch-64bit-float-le-wavex.wav": (2, 480, 48_000, 0),
    "wav/test-8000Hz-le-2ch-1byteu.wav": (2, 800, 8000, 136),
    "wav/test-8000Hz-le-3ch-5S-24bit.wav": (3, 5, 8000, -(2**23)),
    "wav/test-8000Hz-le-4ch-9S-12bit.wav": (4, 9, 8000, 0),
    "../cytosense/eijsden_beads.npz": (9, 14_976, None, 0),
    "../cytosense/sample_example_pulses.csv": (9, 3745, None, 0.9155554),
}


def read_real(path):
    described = describe_lab_recording(path)
    rig = amend(
        RIG,
        "test",
        channels=described["channels"],
        sample_rate_hz=described["sample_rate_hz"] or 1,
        trigger={},
    )
    return values(path, rig), described["sample_rate_hz"]


@pytest.mark.parametrize("name", REAL)
def test_other_peoples_files(real_data, name):
    path = real_data / "lab_formats" / name
    if isinstance(REAL[name], str):
        with pytest.raises(PolarpulseError, match=REAL[name]):
            read_real(path)
        return
    samples, rate_hz = read_real(path)
    assert (*samples.shape[::-1], rate_hz, samples[0, 0]) == pytest.approx(REAL[name])
    if path.suffix == ".tdms":
        channels = TdmsFile.read(path).groups()[0].channels()
        assert np.array_equal(samples.T, [channel[:] for channel in channels])


@pytest.mark.parametrize("largest_piece", [100, 1 << 20])
def test_tdms_timestamps_give_the_rate_and_the_gaps(tmp_path, monkeypatch, largest_piece):
    monkeypatch.setattr(tdms, "MAX_CHUNK_BYTES", largest_piece)
    steps = np.delete(np.arange(3000), [700, 701, 2500])
    stamps = np.datetime64("2026-06-01T12:00", "us") + 50 * steps
    with TdmsWriter(tmp_path / "a.tdms") as writer:
        for part in np.array_split(np.arange(len(steps)), 3):
            vectors = {"Stamp": stamps[part], "fwd": np.sin(part)}
            writer.write_segment([ChannelObject("Run", name, each) for name, each in vectors.items()])
    described = describe_lab_recording(tmp_path / "a.tdms")
    assert [described[key] for key in ("channels", "sample_rate_hz", "samples_lost")] == [["fwd"], 20_000, 3]


@pytest.mark.parametrize("heading", ["Time 40Ca | 40Ca.16O", "Uhrzeit", "Acquired at"])
def test_a_clock_gives_the_rate_under_any_heading(tmp_path, heading):
    table = pd.DataFrame(COUNTS, columns=NAMES).rename_axis("Number")
    table.insert(0, heading, [f"00:00:{time:010.7f}" for time in lab_files.times(COUNTS)])
    table.to_csv(path := tmp_path / "a.csv")
    assert np.array_equal(values(path), COUNTS)
    assert "says 50000 Hz but" in refusal(path, amend(RIG, "test", sample_rate_hz=25_000))
    table.assign(**{heading: "12:00:00.5"}).to_csv(path)
    assert np.array_equal(values(path), COUNTS)


@pytest.mark.parametrize(("name", "header_bytes"), [("a.rtdc", 0), ("a", 0), ("a.txt", 0), ("a.dat", 1024)])
def test_hdf5_is_read_under_any_suffix(tmp_path, name, header_bytes):
    with h5py.File(path := tmp_path / name, "w", userblock_size=header_bytes) as file:
        file["adc"] = COUNTS
    assert np.array_equal(values(path), COUNTS)
    assert recordings_in(tmp_path) == ([path], [])


@pytest.mark.parametrize("place", ["trace/{}", "{}/data", "{}"])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_matrix_for_each_channel_holds_segmented_pulses(tmp_path, place, order):
    pulses = counts(20_000).reshape(40, 500, 3)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        for k, name in enumerate(NAMES):
            file[place.format(name)] = pulses[..., k].transpose(order)
    layout = ",".join(("pulses", "samples")[k] for k in order)
    for given in {}, {"layout": layout}, {"array": ",".join(map(place.format, NAMES))}:
        assert np.array_equal(values(path, **given), pulses.reshape(-1, 3))
    assert describe_lab_recording(path, RIG)["windows"] == 40
    assert "may be pulses,samples or samples,pulses" in refusal(path, layout="samples,channels")


def test_each_matrix_has_its_own_unit_and_unclear_axes_are_refused(tmp_path):
    noise = np.random.default_rng(0).normal(size=(30, 100, 3))
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        for k, unit in enumerate(("V", "mV", "V")):
            file.create_dataset(NAMES[k], data=noise[..., k]).attrs["unit"] = unit
    assert "may be pulses,samples or samples,pulses" in refusal(path, VOLTS)
    assert np.allclose(values(path, VOLTS, layout="pulses,samples"), noise.reshape(-1, 3) * [1, 1e-3, 1])
    with pytest.raises(PolarpulseError, match="does not show which axis is time"):
        describe_lab_recording(path, reading=options(array="fwd"))


@pytest.mark.parametrize("name", ["a.csv", "a.wav", "a.npy", "a.tdms", "vectors.hdf5", "a.mat"])
def test_a_file_may_be_one_capture(tmp_path, name):
    WRITERS[name](path := tmp_path / name, COUNTS)
    layout = "pulses,channels,samples" if name == "a.mat" else "pulses,samples,channels"
    described = describe_lab_recording(path, RIG, options(layout=layout))
    assert (described["windows"], described["samples"]) == (1, len(COUNTS))
    assert np.array_equal(values(path, layout=layout), COUNTS)


def test_a_table_with_a_pulse_in_each_row_is_not_one_capture(tmp_path):
    np.savetxt(path := tmp_path / "a.csv", CUT[:, :40, 0], delimiter=",")
    assert "needs a row per sample" in refusal(path, layout="pulses,samples")


def test_times_with_a_unit_in_each_cell_are_not_skipped(tmp_path):
    table = lab_files.frame(COUNTS).assign(time=[f"{20 * k} us" for k in range(len(COUNTS))])
    table.to_csv(path := tmp_path / "a.csv", index=False)
    assert "column 'time' is not a number" in refusal(path)
    assert np.array_equal(values(path, rate=RATE_HZ), COUNTS)
