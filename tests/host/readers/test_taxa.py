import pytest

from edge.contracts.errors import PolarpulseError
from edge.contracts.taxa import Taxon
from host.readers.taxa import taxa_of_data


def test_only_what_is_declared_is_a_taxon(tmp_path, capsys):
    assert taxa_of_data(tmp_path, ["a"]) == {}
    (tmp_path / "classes.toml").write_text(
        '\ufeff["=1+1"]\nname = "Cryptomonas"\naphia_id = 106282\n'
        '[classes]\nname = " Betula\xa0nana"\n[gone]\nname = "x"',
        encoding="utf-8",
    )
    assert taxa_of_data(tmp_path, ["=1+1", "classes", "silt"]) == {
        "=1+1": Taxon(name="Cryptomonas", aphia_id=106282),
        "classes": Taxon(name="Betula nana"),
    }
    assert "no class has that name: gone" in capsys.readouterr().err


def test_a_class_is_found_however_its_accents_are_spelt(tmp_path):
    (tmp_path / "classes.toml").write_text('["Diatome\u0301e"]\nname = "Navicula"', encoding="utf-8")
    assert taxa_of_data(tmp_path, ["Diatom\xe9e"]) == {"Diatom\xe9e": Taxon(name="Navicula")}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('a = "Cryptomonas"', r"'a' is not a table; write \[CLASS\]"),
        ('[a]\nname = "x"\naphiaid = 1', "did you mean 'aphia_id'"),
        ("[a]\nbiovolume = 1", "did you mean 'biovolume_um3'"),
        ("[a]\ncarbon_pg = 0", "greater than 0"),
        ('[a]\nname = "x"\nuncertainty = 0.1', "has an uncertainty, but no biovolume_um3"),
        ("[a]\naphia_id = 1", r"a\.name' is missing"),
        ('[a]\nname = "x"\naphia_id = 0', "greater than 0"),
        ('[a]\nname = "x"\naphia_id = 7\n[b]\nname = "y"\naphia_id = 7', "7 is both 'x' and 'y'"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    (tmp_path / "classes.toml").write_text(text)
    with pytest.raises(PolarpulseError, match=rf"classes\.toml: .*{message}"):
        taxa_of_data(tmp_path, ["a", "b"])
