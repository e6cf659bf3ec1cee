import numpy as np
import pytest

from edge.acquire.effective_instrument import amend
from edge.contracts.errors import PolarpulseError
from host.readers.formats import text
from host.readers.headers import rate_from_settings
from host.readers.recordings import describe_lab_recording
from tests.host.readers import lab_files
from tests.host.readers.lab_files import RIG, resolved, values

PAIR = amend(RIG, "test", channels=["fwd", "side"])
SIGNAL = np.random.default_rng(0).normal(0, 1, (40, 2)).round(4)


def rows(pattern, signal=SIGNAL):
    return "".join(
        pattern.format(n=n, s=n * 2e-5, ms=n * 0.02, a=a, b=b) + "\n"
        for n, (a, b) in enumerate(signal.tolist())
    )


def saved(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / "a.csv"


def tektronix_tds():
    settings = ["Record Length,40", "Sample Interval,2e-05", ",", "Source,CH{}", "Vertical Units,V"]
    settings += [","] * len(SIGNAL)
    return "".join(
        f"{left.format(1)},,{n * 2e-5:15.9f},{a:9.4f},,{left.format(2)},,{n * 2e-5:15.9f},{b:9.4f},\n"
        for n, (left, (a, b)) in enumerate(zip(settings, SIGNAL.tolist(), strict=False))
    )


CLEAN = "time (s),fwd (V),side (V)\n" + rows("{s:.6f},{a},{b}")
TABLES = {
    "clean": CLEAN,
    "excel": "\ufeffsep=;\r\n" + CLEAN.replace(",", ";").replace(".", ",").replace("\n", ";;\r\n"),
    "dashes": CLEAN.replace("\n", "\n,-,-\n", 1),
    "mixed signs": "t (s);fwd (V);side (V)\n" + rows("{s:.6f};{a:.5f};{b:.5f}").replace(";0.", ";0,"),
    "old mac": CLEAN.replace("\n", "\r"),
    "quoted commas": "time (s),fwd (V),side (V)\n"
    + rows('"{s:.6f}"|"{a}"|"{b}"').replace(".", ",").replace("|", ","),
    "titled": "Run 7, 2026\nGain,10,10\n\n"
    + CLEAN.upper().replace("\n0.0002", "\n\n,,\n0.0002")
    + "End of data\n",
    "remarks": "# fs = 50 kHz\n# side_V fwd_V\n" + rows("{b} {a}") + "# stopped\n",
    "ansi": ("Zeit;side;fwd\n\xb5s;V;V\n" + rows("{ms:.2f}e3;{b};{a}")).encode("cp1252"),
    "index and setting": "Sample rate (Hz):,50000\nUnits,V\nsample,fwd,side\n" + rows("{n},{a},{b}"),
    "picoscope": "Tiempo\tCanal A\tCanal B\n(ms)\t(V)\t(V)\n\n"
    + rows("{ms:.8f}\t{a}\t{b}").replace(".", ","),
    "rigol": "X,CH1,CH2,Start,Increment,\nSequence,Volt,Volt,-3e-03,2e-05,\n" + rows("{n},{a},{b},"),
    "rigol dho": "CH1V,CH2V,t0 = -5e-03, tInc = 2e-05,\n" + rows("{a},{b},,"),
    "tektronix mso": "Model,MSO4104\nHorizontal Units,S\nSample Interval,2e-05\nVertical Units,V,V\nLabel,,\n"
    + "TIME,CH1,CH2\n"
    + rows("{s:.4e},{a},{b}"),
    "tektronix 5 series": "Model,MSO54\n\nChannel,CH1,,Channel,CH2\nVertical Units,V,,Vertical Units,V\n\n"
    + "TIME,CH1,,TIME,CH2\n"
    + rows("{s:.4e},{a},,{s:.4e},{b}"),
    "tektronix tds": tektronix_tds(),
    "keysight": "x-axis,1,2\nsecond,Volt,Volt\n" + rows("{s:+.5E},{a:+.5E},{b:+.5E}"),
    "siglent": "Vertical Units,CH1:V,CH2:V\nSource,CH1,CH2\nSecond,Value,Value\n" + rows("{s:.6f},{a},{b}"),
    "labview graph": "Time - Plot 0\tAmplitude - Plot 0 (V)\tTime - Plot 1\tAmplitude - Plot 1 (V)\n"
    + rows("{s:.6f}\t{a}\t{s:.6f}\t{b}"),
    "rohde": "in s,C1 in V,C2 in V\n" + rows("{s:.6f},{a},{b}"),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_as_people_and_oscilloscopes_save_them(tmp_path, monkeypatch, name):
    monkeypatch.setattr(text, "PIECE_LENGTH", 300)
    described = describe_lab_recording(path := saved(tmp_path, TABLES[name]))
    assert (len(described["channels"]), described["sample_rate_hz"], described["unit"]) == (2, 50_000, "V")
    assert np.allclose(values(path, PAIR), SIGNAL, rtol=1e-12)


def test_one_column_with_decimal_commas_is_not_two_channels(tmp_path):
    for header in ("", "fwd\n"):
        path = saved(tmp_path, header + rows("{a}").replace(".", ","))
        assert describe_lab_recording(path)["channels"] == [header.strip() or "ch0"]


def test_names_above_a_row_of_unknown_words_are_not_passed_over(tmp_path):
    assert np.allclose(values(saved(tmp_path, "side,fwd\nsignal,signal\n" + rows("{b},{a}")), PAIR), SIGNAL)


def test_channels_may_be_named_by_numbers(tmp_path):
    path = saved(tmp_path, "90,45\n" + rows("{b},{a}"))
    assert np.allclose(values(path, amend(RIG, "test", channels=["45", "90"])), SIGNAL)


def test_grouped_thousands_are_settled_by_the_option(tmp_path):
    path = saved(tmp_path, "fwd\tside\n998\t1,002\n1,004\t997\n")
    with pytest.raises(PolarpulseError, match="--layout decimal-point"):
        values(path, PAIR)
    assert values(path, PAIR, layout="decimal-point").tolist() == [[998, 1002], [1004, 997]]
    assert values(path, PAIR, layout="decimal-comma").tolist() == [[998, 1.002], [1.004, 997]]
    assert values(saved(tmp_path, "fwd;side\n1.234,5;7\n3;2.000\n"), PAIR).tolist() == [
        [1234.5, 7],
        [3, 2000],
    ]


def timed(tmp_path, times, heading="time (s)", form=".9f"):
    noise = np.random.default_rng(0).integers(0, 99, len(times))
    lines = (f"{time:{form}},{value},{value}\n" for time, value in zip(times, noise, strict=True))
    return saved(tmp_path, f"{heading},fwd,side\n" + "".join(lines))


@pytest.mark.parametrize("missing", [[7], [7, 8, 9, 3000], [4500], [10, 500, 2000, 5000]])
def test_missing_rows_become_gaps(tmp_path, missing):
    described = describe_lab_recording(timed(tmp_path, np.delete(np.arange(6000), missing) / 50_000))
    assert (described["sample_rate_hz"], described["samples_lost"]) == (50_000, len(missing))


@pytest.mark.parametrize(
    ("rate_hz", "start_s", "form"),
    [
        (50_000, 0, ".4f"),
        (96_000, 0, ".5f"),
        (44_100, -0.1, ".6f"),
        (200_000, 0.97, ".5g"),
        (50_000, 1.7e9, ".6f"),
    ],
)
def test_rounded_times_give_the_rate_and_no_gaps(tmp_path, monkeypatch, rate_hz, start_s, form):
    monkeypatch.setattr(text, "PIECE_LENGTH", 9000)
    path = timed(tmp_path, start_s + np.arange(9000) / rate_hz, form=form)
    described = describe_lab_recording(path, amend(PAIR, "test", sample_rate_hz=rate_hz))
    assert (described["sample_rate_hz"], described["samples_lost"]) == (rate_hz, 0)


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        (np.r_[np.arange(5000), np.arange(1000)], "line 5002: column 'time .s.' runs backwards"),
        (np.r_[np.arange(5000), 5000 + 2 * np.arange(3000)], "not evenly spaced"),
        (np.arange(50) ** 2, "not evenly spaced"),
        (np.zeros(50), "stands still"),
    ],
)
def test_uneven_times_are_refused_unless_the_rate_is_stated(tmp_path, steps, cause):
    with pytest.raises(PolarpulseError, match=f"{cause}.*--rate 50000"):
        values(path := timed(tmp_path, steps / 50_000), PAIR)
    assert len(values(path, PAIR, rate=50_000)) == len(steps)


def test_times_without_a_unit_may_be_in_milliseconds(tmp_path):
    assert resolved(timed(tmp_path, np.arange(50) / 50, "time"), PAIR).sample_rate_hz == 50_000
    with pytest.raises(PolarpulseError, match="says 50 Hz"):
        resolved(timed(tmp_path, np.arange(50) / 50), PAIR)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("Fs", 2500),
        ("Sampling rate", "2,5 kHz"),
        ("sample_rate_khz", 2.5),
        ("rate", "2,500"),
        ("dt (ms)", "0.4"),
    ],
)
def test_a_rate_among_the_settings(key, value):
    assert rate_from_settings({"flow rate": 3, key: value}).hz == 2500


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN + "0.0008,\u221e,1\n", "line 42: .* beyond the input's range"),
        (CLEAN + "0.0008,1", "line 42: column 'side .V.' is empty"),
        (2 * ("fwd,side\n" + rows("{a},{b}")), "line 42: column 'fwd' holds 'fwd'"),
        ("fwd,side\n,1\n" + rows("{a},{b}"), "line 2: column 'fwd' is empty"),
        ("fwd,side\n" + rows("{a},{b}").replace(".", ","), "more cells than the header"),
        ("Sample rate,1000\n" + CLEAN, "says 1000 Hz but its column"),
        (CLEAN + "1,1,1\n" * 900 + "\0", "zero bytes"),
        ("\1\2\3\4\0\5" * 9, "not a text table"),
        ("Dear diary,\nwe saw 3 algae.\n", "no table of numbers"),
        ("time\n1\n2\n", "no column of samples"),
        ("1," * 60_000, "over 100,000 characters"),
        (("1," * 2000 + "\n") * 3, "limit is 1,024"),
        ("t,fwd,side\n" + rows("{s},{a},"), "line 2: column 'side' is empty"),
        ("fwd,side\n" + rows("{a},{b},,{a}"), "line 2: has more cells than the header"),
    ],
    ids=range(14),
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(PolarpulseError, match=cause):
        values(saved(tmp_path, content), PAIR)


@pytest.mark.parametrize("at", [0, 1, 20, 39])
@pytest.mark.parametrize("spoilt", ["#DIV/0!", "#WERT!", "#NAME?", "#NV", "#N/A", "Err:502", "NaN", "-inf"])
@pytest.mark.parametrize("heading", ["time (s),fwd,side\n", "fwd,side\n", "", "fwd\n"])
def test_a_row_with_an_error_for_a_number_is_never_passed_over(tmp_path, heading, spoilt, at):
    pattern = {"time (s),fwd,side\n": "{s:.6f},{a},{b}", "fwd\n": "{a}"}.get(heading, "{a},{b}")
    lines, rig = (
        rows(pattern).splitlines(),
        amend(RIG, "test", channels=["fwd"]) if pattern == "{a}" else PAIR,
    )
    cells = lines[at].split(",")
    for row in ([spoilt, *cells[1:]], [spoilt] * len(cells)):
        path = saved(tmp_path, heading + "\n".join([*lines[:at], ",".join(row), *lines[at + 1 :]]))
        with pytest.raises(PolarpulseError, match=f"line {at + 1 + bool(heading)}: column"):
            values(path, rig)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("0.000000,", "start,"), "line 2: .* holds 'start'"),
        (CLEAN.replace("0.000000,", "########,"), "line 2: .* holds '####"),
        (CLEAN.replace("\n", "\ns,V,V\n0,over,over\n", 1), "line 3: .* holds 'over'"),
        ("note,fwd,side\n" + rows("ok,{a},{b}") + "lost,,\nok,1,1\n", "line 42: column 'fwd' is empty"),
        (
            "fwd,side,note\n" + rows("{a},{b},ok") + '1,1,"5\n2,2,ok\n3,3,6"\n4,4,ok\n',
            "line 42: a quote opens",
        ),
    ],
    ids=range(5),
)
def test_no_row_is_taken_for_a_heading_a_blank_or_a_part_of_another(tmp_path, content, cause):
    with pytest.raises(PolarpulseError, match=cause):
        values(saved(tmp_path, content), PAIR)


def test_a_quoted_empty_cell_is_no_blank_line(tmp_path):
    with pytest.raises(PolarpulseError, match="line 42: column 'fwd'"):
        values(saved(tmp_path, "fwd\n" + rows("{a}") + '""\n1\n'), amend(RIG, "test", channels=["fwd"]))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\nGain,10,10\nSample rate,50000,50000\n", 1),
        CLEAN.replace("\n0.0002", "\n#PAUSE\n########\n#what?\n0.0002") + "#END\n",
        "fwd,side,note\n" + rows("{a},{b},ok").replace("ok", '"two\nlines"', 1),
    ],
    ids=["settings", "remarks", "notes"],
)
def test_what_is_no_sample_is_still_passed_over(tmp_path, content):
    assert np.allclose(values(saved(tmp_path, content), PAIR), SIGNAL)


def test_an_lvm_row_that_starts_with_nan_is_no_header(tmp_path):
    lab_files.lvm(path := tmp_path / "a.lvm", lab_files.counts())
    *lines, last = path.read_bytes().splitlines()
    path.write_bytes(b"\n".join([*lines, b"\t".join([b"NaN"] * len(last.split(b"\t"))), last]))
    with pytest.raises(PolarpulseError, match=f"line {len(lines) + 1}: column"):
        values(path)


def test_lvm_segments_must_agree(tmp_path):
    lab_files.lvm(tmp_path / "a.lvm", lab_files.counts(), steps=("2,0E-5", "1,0E-5"))
    with pytest.raises(PolarpulseError, match="segments differ in Delta_X"):
        values(tmp_path / "a.lvm")
