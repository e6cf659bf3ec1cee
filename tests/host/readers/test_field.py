import numpy as np
import pytest

from edge.contracts.errors import PolarpulseError
from edge.contracts.taxa import Taxon
from host.readers.field import read_field_folder
from tests.host.training.made_up import instrument, write_stream, write_windows

CLASSES, TAXA = ("dunaliella", "polystyrene-2um"), {"dunaliella": Taxon(name="Dunaliella salina")}
NAN = pytest.approx(np.nan, nan_ok=True)


@pytest.fixture
def read(tmp_path):
    for seed, name in enumerate(("007", "june")):
        write_stream(tmp_path / name, "round", 3, seed)

    def read(text=None, encoding="utf-8", name="counts.csv"):
        if text is not None:
            (tmp_path / name).write_bytes(text.encode(encoding))
        return read_field_folder(tmp_path, instrument(), CLASSES, TAXA)

    return read


def amounts(folder):
    return {name: own.amount.tolist() for name, own in folder.counts.items()}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("recording,class,per_ml\n007.npy,dunaliella,1200.5\njune.npy,dunaliella,0\n", "utf-8"),
        ("Recording;Class;Per mL\r\n007;Dunaliella;1200,5\r\njune;dunaliella;0\r\n;;\r\n", "utf-8-sig"),
        ("sep=;\rrecording;class;per_ml;\r7;dunaliella;1.200,5;\rJUNE.NPY;dunaliella ;0;\r", "cp1252"),
        (
            "class\trecording\tper_l\tnote\nDunaliella salina\t007\t1 200 500\tbloom\ndunaliella\tjune\t0\t",
            "utf-16",
        ),
        (
            'A, 2026\n\nrecording,class,per_l\nD:\\f\\007.npy,dunaliella,"1,200,500"\n# x\njune,dunaliella,0',
            "utf-8",
        ),
        ('recording, class, cells, volume_ml\n007, dunaliella, "2,401", 2\njune, dunaliella, 0, 2', "utf-8"),
        (
            "recording,class,cells,volume_ml\n007,dunaliella,401,0.5\n007,dunaliella,2000,1.5\njune,dunaliella,0,1",
            "utf-8",
        ),
        ("recording,class,per_ml,per_l\n007,dunaliella,1.2005E+03,\njune,dunaliella,,0", "utf-8"),
    ],
)
def test_counts_are_read_as_labs_save_them(read, text, encoding):
    folder = read(text, encoding)
    assert (amounts(folder), folder.unit) == ({"dunaliella": pytest.approx([1200.5, 0])}, "per_ml")


def test_zero_is_looked_for_and_an_empty_cell_or_no_row_is_not(read):
    folder = read("recording,class,share\n007,dunaliella,0\njune,dunaliella,\njune,karenia,2.5%")
    assert (amounts(folder), folder.unit) == ({"dunaliella": [0, NAN], "karenia": [NAN, 0.025]}, "share")


def test_a_heading_may_hold_the_percent_sign_and_a_genus_its_sp(read):
    folder = read("recording,class,share (%),depth\n007,Karenia sp.,0.5,1\njune,karenia spp,2,1")
    assert amounts(folder) == {"Karenia sp.": [0.005, 0.02]}


def test_counts_are_optional_and_are_never_taken_for_a_recording(read):
    assert (read().counts, len(read().recordings)) == ({}, 2)
    assert len(read("recording,class,per_ml\n" + "007,dunaliella,1\n" * 50).recordings) == 2


@pytest.mark.parametrize(
    ("text", "per_ml"),
    [("007;a;1,200\njune;a;0,5", 1.2), ("007;a;1.200\njune;a;0,5", 1200), ("007;a;1,200\njune;a;0.5", 1200)],
)
def test_other_numbers_say_what_a_mark_before_three_digits_is(read, text, per_ml):
    assert amounts(read(f"recording;class;per_ml\n{text}"))["a"][0] == per_ml


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("per_ml\n007,dunaliela,3", "line 2: no class is called 'dunaliela'; did you mean 'dunaliella'"),
        ("per_ml\n007,karenia,3\n007,karenia,4\njune,karenja,3", "line 4: .* did you mean 'karenia'"),
        ("per_ml\njuen,dunaliella,3", "no one recording .* did you mean 'june.npy'"),
        ("per_ml\n007,dunaliella,<10", "per_ml should be a number, found '<10'"),
        ("per_ml\n007,dunaliella,1e999", "should be a number"),
        ("per_ml\n007,dunaliella,-999", "cannot be -999; leave it empty"),
        ("per_ml\n007,dunaliella,5%", "cannot be 5%"),
        ("per_ml\n007,dunaliella,1,5", "more cells than there are headings"),
        ("per_ml\n007,,1", "needs a class .* remove a row of totals or units"),
        ("per_l,notes\n007,dunaliella,12,500\njune,dunaliella,3,calm", "per_l may be 12,500"),
        ("per_ml\n007,dunaliella,", "has no counts"),
        ("per_ml\n007,Total,1", "cannot name a class"),
        ("per_ml\n007,alga é,1", "not UTF-8"),
        ("per_ml,per_ml\n007,dunaliella,1,1", "two columns called 'per_ml'"),
        ("per_ml,per_l\n007,dunaliella,1,1", "per_ml and per_l disagree"),
        ("per_ml,share\n007,dunaliella,1,\njune,dunaliella,,0.1", "shares and concentrations are mixed"),
        ("cells\n007,dunaliella,12", "cells needs volume_ml"),
        ("share\n007,dunaliella,5", "add up to 5; write 5% as 0.05"),
        ("abundance\n007,dunaliella,5", "needs a column per_ml, per_l or share"),
        ('per_ml\n007,"' + "x" * 200_000, "not a CSV table"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_wrong_or_ambiguous_is_refused_with_its_cause(read, rows, cause):
    with pytest.raises(PolarpulseError, match=cause):
        read(f"recording,class,{rows}", "cp1252")


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [
        (
            "recording;class;per_ml\n007;dunaliella;1.200",
            "counts.csv",
            "may be a decimal or have its thousands",
        ),
        ("recording\tclass\tper_l\n007\tdunaliella\t12.500", "counts.csv", "may be a decimal or have"),
        ("file,species,per_ml", "counts.csv", "names the columns recording, class"),
        ("PK\x03\x04", "counts.csv", "is a workbook"),
        ("PK\x03\x04", "Counts.xlsx", "read only from counts.csv"),
    ],
)
def test_a_table_that_cannot_be_used_is_never_passed_over(read, text, name, cause):
    with pytest.raises(PolarpulseError, match=cause):
        read(text, name=name)


def test_a_name_near_another_is_a_class_of_its_own_if_the_table_or_its_owner_says_so(read, tmp_path):
    rows = "007,polystyrene-5um,1\n007,alexandrium a,1\n007,alexandrium b,1\njune,dunaliellas,1"
    (tmp_path / "classes.toml").write_text('[dunaliellas]\nname = "Other"')
    assert len(read(f"recording,class,per_ml\n{rows}").counts) == 4


def test_segmented_pulses_need_shares(tmp_path):
    write_windows(tmp_path / "a", "round", 5)
    (tmp_path / "counts.csv").write_text("recording,class,per_ml\na,dunaliella,1")
    with pytest.raises(PolarpulseError, match="segmented pulses have no rate"):
        read_field_folder(tmp_path, instrument(), CLASSES, {})


@pytest.mark.parametrize(("name", "cause"), [("", "has 0 recordings"), ("absent", "not a folder")])
def test_a_field_folder_needs_recordings(tmp_path, name, cause):
    with pytest.raises(PolarpulseError, match=cause):
        read_field_folder(tmp_path / name, instrument(), CLASSES, {})
