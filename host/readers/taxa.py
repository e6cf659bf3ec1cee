"""classes.toml: a table for each class that is a taxon."""

from collections.abc import Collection
from pathlib import Path
from typing import Any
from unicodedata import normalize

from pydantic import model_validator

from edge.console import note
from edge.contracts.documents import StrictModel, read_toml
from edge.contracts.taxa import TAXA_FILE, Taxon


class _TaxaFile(StrictModel):
    classes: dict[str, Taxon]

    @model_validator(mode="before")
    @classmethod
    def _take_tables_as_classes(cls, table: Any) -> Any:
        for name, entry in table.items():
            if not isinstance(entry, dict):
                raise ValueError(f"'{name}' is not a table; write [CLASS], then name and aphia_id below it")
        return {"classes": table}

    @model_validator(mode="after")
    def _check_one_name_per_id(self) -> "_TaxaFile":
        names: dict[int, str] = {}
        for taxon in self.classes.values():
            if taxon.aphia_id and names.setdefault(taxon.aphia_id, taxon.name) != taxon.name:
                raise ValueError(
                    f"aphia_id {taxon.aphia_id} is both '{names[taxon.aphia_id]}' and '{taxon.name}'; "
                    "a synonym has an id of its own"
                )
        return self


def read_taxa(path: Path, classes: Collection[str] | None) -> dict[str, Taxon]:
    """Of these classes, or all. An extra entry only gets a note, as its class may have been set aside."""
    # Normalised as the names of class folders are.
    taxa = {normalize("NFC", name): taxon for name, taxon in read_toml(_TaxaFile, path).classes.items()}
    if classes is None:
        return taxa
    if extra := [name for name in taxa if name not in classes]:
        note(f"{path}: not used, as no class has that name: {', '.join(extra)}")
    return {name: taxa[name] for name in classes if name in taxa}


def taxa_of_data(folder: Path, classes: Collection[str] | None) -> dict[str, Taxon]:
    path = folder / TAXA_FILE
    return read_taxa(path, classes) if path.exists() else {}
