import numpy as np
import pytest

from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument
from host.readers import table
from host.readers.formats import text
from host.readers.recordings import describe_lab_recording, open_lab_recording
from tests.host.training.made_up import instrument

PLAIN = "id,b,note,a\n7,1.5,x,10\n7,2,,20\n07,3,,30\n07,4,,40\n07,5,,50\n"
EXPECTED = [[[10, 1.5], [20, 2]], [[30, 3], [40, 4], [50, 5]]]


def windows_of(path, rig=None):
    source = open_lab_recording(path, rig or instrument(2))
    assert source.segmented
    return [
        window.tolist()
        for item in source.items(1)
        for window in np.split(item.samples[: item.offsets[-1]], item.offsets[1:-1])
    ]


def saved(tmp_path, content):
    path = tmp_path / "pulses.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("length", [1, 14, 25, 100])
def test_windows_do_not_depend_on_how_the_file_is_read(tmp_path, monkeypatch, length):
    monkeypatch.setattr(text, "PIECE_LENGTH", length)
    assert windows_of(saved(tmp_path, PLAIN)) == EXPECTED


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace(",", ";").replace(".", ","),
        PLAIN.encode("utf-16"),
        PLAIN.replace("id,", "Particle ID,"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", ", "),
        PLAIN.replace("id,b,note,a", '"ID","B",note, a '),
        "Exported pulses\n\n" + PLAIN.replace("\n07,4", "\n\n,,,\n07,4") + "\n",
        PLAIN.replace("0\n", "0,\n"),
    ],
)
def test_the_ways_in_which_spreadsheets_save_give_the_same_windows(tmp_path, content):
    assert windows_of(saved(tmp_path, content)) == EXPECTED


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("id,a,b\n\n", "holds no samples"),
        ("id,a\n1,2\n", "no column for channel 'b'"),
        ("id,a,b,a\n1,2,3,4\n", "more than one column 'a'"),
        ("id,a,b\n1,2,3\n\n1,,3\n", "line 4: column 'a' is empty or NaN"),
        ("id,a,b\n1,2,3\n1,2,high\n", "line 3: column 'b' holds 'high'"),
        ("id,a,b\n1,2,3\n1,2,inf\n", "line 3: column 'b' holds 'inf'"),
        ("id;a;b\n1;2,5;3\n1;1.234;3\n", "line 3: column 'a' holds '1.234'"),
        ("id,a,b\n1,2,3\n,2,3\n", "line 3: column 'id' is empty"),
        ("id,a,b\n1,2,3\n2,2,3\n1,2,3\n", "line 4: id '1' comes back"),
        ("id,a,b\n1,2,3\n2,2,3\n", "id '1' has a single row"),
        ("id,a,b\n1,2,3\n1,2,3\nTotal,4,6\n", "id 'Total' has a single row"),
        ("id,a,b\n1,2,5,3\n", "more cells than the header"),
        ("id,a,b\n1,2,5,3,5\n", "more cells than the header"),
        ('id,a,b\n1,"2,3\n', "not valid CSV"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(PolarpulseError, match=rf"pulses\.csv: .*{cause}"):
        windows_of(saved(tmp_path, content))


def test_an_endless_window_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "MAX_WINDOW_SAMPLES", 2)
    with pytest.raises(PolarpulseError, match="pulse '07' has over 2 rows"):
        windows_of(saved(tmp_path, PLAIN))


def test_a_missing_or_foreign_file_is_refused(tmp_path):
    with pytest.raises(PolarpulseError, match="No such file"):
        windows_of(tmp_path / "absent.csv")
    with pytest.raises(PolarpulseError, match=r"not a kind of recording.*\.csv"):
        windows_of(saved(tmp_path, PLAIN).rename(tmp_path / "pulses.xlsx"))


def test_the_sidecar_applies_and_stop_ends_the_windows(tmp_path):
    (tmp_path / "pulses.json").write_text('{"sample_rate_hz": 5000, "origin": "measured"}')
    source = open_lab_recording(saved(tmp_path, PLAIN), instrument(2))
    assert (source.instrument.sample_rate_hz, source.origin) == (5000, "measured")
    source.stop()
    assert not list(source.items(1))


def test_a_cytosense_export_is_read_whole(real_data):
    path = real_data / "cytosense" / "sample_example_pulses.csv"
    description = describe_lab_recording(path)
    assert (description["windows"], description["samples"], len(description["channels"])) == (150, 74, 9)
    rig = Instrument(name="cytosense", sample_rate_hz=4e6, channels=description["channels"])
    lengths = [len(window) for window in windows_of(path, rig)]
    assert (len(lengths), min(lengths), max(lengths)) == (150, 15, 74)


@pytest.mark.parametrize(
    "content", ["id\ta\n1\t998\n1\t1,002\n", "id;a\n1;998\n1;1.002\n", 'id,a\n1,998\n1,"1,002"\n']
)
def test_grouped_thousands_are_not_taken_for_decimals(tmp_path, content):
    with pytest.raises(PolarpulseError, match="thousands grouped"):
        windows_of(saved(tmp_path, content))


def test_a_pulse_may_be_called_na(tmp_path):
    assert len(windows_of(saved(tmp_path, "id,a,b\nNA,1,1\nNA,2,1\nB,3,1\nB,4,1\n"))) == 2
