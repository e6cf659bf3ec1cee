"""What species a class is, and how much matter. classes.toml declares it, and bundles carry it to exports."""

from pydantic import Field, field_validator

from edge.contracts.documents import StrictModel

TAXA_FILE = "classes.toml"
# Beside recordings of a site's water: what a microscopist counted in each.
COUNTS_FILE = "counts.csv"


class Taxon(StrictModel):
    # CF wants the name exactly as the register spells it: no author, and no "sp." after a genus.
    name: str = Field(min_length=1, max_length=200)
    # Its number in the World Register of Marine Species.
    aphia_id: int | None = Field(default=None, gt=0, lt=2**31)

    @field_validator("name", mode="before")
    @classmethod
    def _use_plain_spaces(cls, name: object) -> object:
        """A name pasted from a web page often has a no-break space, and would then match no register."""
        return " ".join(name.split()) if isinstance(name, str) else name

    @property
    def lsid(self) -> str | None:
        return None if self.aphia_id is None else f"urn:lsid:marinespecies.org:taxname:{self.aphia_id}"


class Factors(StrictModel):
    """The mean of one particle of a class."""

    biovolume_um3: float | None = Field(default=None, gt=0, le=1e15)
    carbon_pg: float | None = Field(default=None, gt=0, le=1e15)
    mass_pg: float | None = Field(default=None, gt=0, le=1e15)
    # Their standard uncertainty, as a share. The default is that of a volume from a table, not from the site.
    uncertainty: float = Field(default=0.3, ge=0, le=1)
