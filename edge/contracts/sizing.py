"""The `[sizing]` table: the heights that beads of each size give. The node only carries it to its records."""

from itertools import pairwise
from typing import Literal

from pydantic import Field, PositiveFloat, model_validator

from edge.contracts.documents import StrictModel


class SizedBeads(StrictModel):
    """Heights are of the signal that the trigger watches, before any `[calibration]`."""

    name: str = Field(min_length=1, max_length=100)
    # On the beam's axis.
    height: PositiveFloat
    # By how much the farthest path dims a bead, and the deviation that is left. Both are in log2 of height.
    dimming_octaves: float = Field(ge=0, le=20)
    spread_octaves: float = Field(gt=0, le=4)


class Sizing(StrictModel):
    version: Literal[1] = 1
    origin: Literal["measured", "simulated", "unknown"] = "unknown"
    # Of the heights.
    unit: str
    # An optical diameter is that of a sphere of this index which gives the same height.
    refractive_index: float = Field(gt=0, le=4)
    medium_index: float = Field(ge=1, le=2)
    aperture_deg: float = Field(gt=0, le=60)
    # The bins' edges, and the height on the axis at each.
    edges_um: tuple[PositiveFloat, ...] = Field(min_length=2, max_length=64)
    edge_heights: tuple[PositiveFloat, ...]
    beads: tuple[SizedBeads, ...] = Field(min_length=1, max_length=64)

    @model_validator(mode="after")
    def _check_edges(self) -> "Sizing":
        pairs = (*pairwise(self.edges_um), *pairwise(self.edge_heights))
        if len(self.edges_um) != len(self.edge_heights) or any(low >= high for low, high in pairs):
            raise ValueError("edges_um and edge_heights must be equally long, and rise")
        return self

    @property
    def source(self) -> str:
        return f"{', '.join(one.name for one in self.beads)} (origin {self.origin})"
