"""classes.toml: a table for each class that is a taxon, or has a known volume or mass."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any
from unicodedata import normalize

from pydantic import model_validator

from edge.console import note
from edge.contracts.documents import StrictModel, read_toml, validate
from edge.contracts.taxa import TAXA_FILE, Factors, Taxon


class _Entry(Factors):
    name: str | None = None
    aphia_id: int | None = None

    @property
    def taxon(self) -> dict[str, Any]:
        return self.model_dump(include=set(Taxon.model_fields), exclude_unset=True)

    @property
    def factors(self) -> dict[str, Any]:
        return self.model_dump(include=set(Factors.model_fields), exclude_unset=True)

    @model_validator(mode="after")
    def _check_uncertainty(self) -> "_Entry":
        if [*self.factors] == ["uncertainty"]:
            raise ValueError("has an uncertainty, but no biovolume_um3, carbon_pg or mass_pg")
        return self


class _ClassesFile(StrictModel):
    classes: dict[str, _Entry]

    @model_validator(mode="before")
    @classmethod
    def _take_tables_as_classes(cls, table: Any) -> Any:
        for name, entry in table.items():
            if not isinstance(entry, dict):
                raise ValueError(f"'{name}' is not a table; write [CLASS], then name and aphia_id below it")
        return {"classes": table}


class _Taxa(StrictModel):
    classes: dict[str, Taxon]

    @model_validator(mode="after")
    def _check_one_name_per_id(self) -> "_Taxa":
        names: dict[int, str] = {}
        for taxon in self.classes.values():
            if taxon.aphia_id and names.setdefault(taxon.aphia_id, taxon.name) != taxon.name:
                raise ValueError(
                    f"aphia_id {taxon.aphia_id} is both '{names[taxon.aphia_id]}' and '{taxon.name}'; "
                    "a synonym has an id of its own"
                )
        return self


def read_classes(path: Path) -> tuple[dict[str, Taxon], dict[str, Factors]]:
    # Normalised as the names of class folders are.
    entries = {normalize("NFC", name): one for name, one in read_toml(_ClassesFile, path).classes.items()}
    taxa = {name: one.taxon for name, one in entries.items() if one.taxon or not one.factors}
    factors = {name: Factors(**one.factors) for name, one in entries.items() if one.factors}
    return validate(_Taxa, {"classes": taxa}, path).classes, factors


def note_unused(path: Path, declared: Iterable[str], classes: Collection[str]) -> None:
    """An extra entry is no error, as its class may have been set aside."""
    if extra := dict.fromkeys(name for name in declared if name not in classes):
        note(f"{path}: not used, as no class has that name: {', '.join(extra)}")


def taxa_of_data(folder: Path, classes: Collection[str] | None) -> dict[str, Taxon]:
    """Of these classes, or all."""
    taxa, factors = read_classes(path) if (path := folder / TAXA_FILE).exists() else ({}, {})
    if classes is None:
        return taxa
    note_unused(path, [*taxa, *factors], classes)
    return {name: taxa[name] for name in classes if name in taxa}


def factors_of_data(folder: Path) -> dict[str, Factors]:
    return read_classes(path)[1] if (path := folder / TAXA_FILE).exists() else {}
