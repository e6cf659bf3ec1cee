"""A kind of particle, described by its physical properties alone."""

import math

from pydantic import Field

from edge.contracts.documents import StrictModel
from edge.contracts.taxa import Taxon

# Every normal distribution is cut off here, which bounds the tables and the length of a pulse.
CUT_OFF_SIGMAS = 3.0


class Material(StrictModel):
    """The refractive index against vacuum is `index` + i `absorption`."""

    index: float = Field(ge=1, le=4)
    absorption: float = Field(default=0.0, ge=0, le=4)

    @property
    def complex_index(self) -> complex:
        return complex(self.index, self.absorption)


class Shell(Material):
    """A coat, such as a cell wall, that takes up this share of the radius."""

    radius_share: float = Field(gt=0, lt=1)


class Granules(Material):
    """Small spheres inside the particle, such as starch grains and oil droplets."""

    diameter_um: float = Field(ge=0.01, le=5)
    volume_share: float = Field(gt=0, le=0.5)
    # How much both figures differ from one particle to the next.
    spread: float = Field(default=0.4, ge=0, le=0.7)


class ParticleType(Material):
    """Diameters are those of the sphere of equal volume. A spread is the deviation of a logarithm."""

    diameter_um: float = Field(ge=0.01, le=300)
    diameter_spread: float = Field(default=0.0, ge=0, le=0.7)
    # How much the median diameter differs from one culture or batch, that is one seed, to the next.
    batch_spread: float = Field(default=0.0, ge=0, le=0.2)
    index_sd: float = Field(default=0.0, ge=0, le=0.1)
    # Length along the axis of symmetry over width: above 1 a rod, below 1 a disc.
    aspect_ratio: float = Field(default=1.0, ge=0.05, le=20)
    aspect_spread: float = Field(default=0.0, ge=0, le=0.5)
    # Index for light polarised along that axis, minus that for light polarised across it.
    birefringence: float = Field(default=0.0, ge=-0.5, le=0.5)
    # The share of back-scattered light whose polarisation facets, pores and repeated scattering scramble.
    depolarisation: float = Field(default=0.0, ge=0, le=1)
    depolarisation_spread: float = Field(default=0.4, ge=0, le=1)
    shell: Shell | None = None
    granules: Granules | None = None
    # The species that these stand in for. It changes no signal.
    taxon: Taxon | None = None

    @property
    def extent_range_um(self) -> tuple[float, float]:
        """The shortest and the longest axis that any of these particles has."""
        factor = math.exp(CUT_OFF_SIGMAS * self.aspect_spread)
        aspects = (self.aspect_ratio / factor, self.aspect_ratio * factor)
        axes = [aspect**power for aspect in aspects for power in (2 / 3, -1 / 3)]
        factor = math.exp(CUT_OFF_SIGMAS * (self.diameter_spread + self.batch_spread))
        return self.diameter_um / factor * min(axes), self.diameter_um * factor * max(axes)
