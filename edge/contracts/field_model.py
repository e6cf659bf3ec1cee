"""What a bundle holds of a site's water, if it was trained with `--field`.

Pulses are sorted into cells. An interval keeps the count in each, and the estimator explains those counts as
the classes' templates on top of a background that drifts.
"""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from edge.contracts.documents import StrictModel

# A particle's cell is stored in a byte.
MAX_CELLS = 256
MAX_AXES, MAX_MODES = 16, 32
# Coordinates are whole numbers, so that every processor puts a pulse in the same cell. This many of them make
# one standard deviation of the site's pulses.
STEPS_PER_SIGMA = 1024

Coordinate = Annotated[int, Field(ge=-(1 << 20), le=1 << 20)]


class Cell(StrictModel):
    # A pulse goes to the nearest cell among those of its network output and margin bin.
    output: NonNegativeInt
    margin_bin: NonNegativeInt
    centre: tuple[Coordinate, ...]
    # The output that its pulses are labelled as. The last is `unknown`.
    label: NonNegativeInt


class Background(StrictModel):
    """The water less its classes. Vectors have a share for each cell."""

    mean: tuple[PositiveFloat, ...]
    mean_error: tuple[NonNegativeFloat, ...]
    # How it differed among the field recordings: their outer products add up to a covariance.
    modes: tuple[tuple[float, ...], ...] = Field(max_length=MAX_MODES)
    # How else it may differ, as a Gaussian process on its logarithm: the variance and length, in sigmas,
    # of each squared-exponential term, and the variance of each cell by itself.
    kernel: tuple[tuple[NonNegativeFloat, PositiveFloat], ...] = Field(max_length=4)
    nugget: NonNegativeFloat
    # Water whose drift is beyond this many times the usual variance is unlike any in the field recordings.
    most_drift: PositiveFloat
    # Particles that look just like a class may come and go, by this share of the background under it.
    subtraction_error: NonNegativeFloat = 0


class ReferenceFit(StrictModel):
    """How one class's estimate is tied to the microscope's counts."""

    # The recordings in which it was counted.
    samples: NonNegativeInt = 0
    is_cultured: bool = True
    # The covariance of two errors: in the share that is read when there is none, and in the logarithm of the
    # response to it.
    zero_variance: NonNegativeFloat = 0
    covariance: float = 0
    response_variance: NonNegativeFloat = 0
    # What its share and rate are uncertain by besides, as a share, but not its concentration.
    scale_uncertainty: NonNegativeFloat = 0
    # Without counts: the most of it that even the poorest field recording may have held.
    undetected_share: NonNegativeFloat = 0
    # The estimate is divided by this.
    response: PositiveFloat = 1
    # From a share of the pulses to one of all particles, if the counts were shares.
    share_factor: PositiveFloat = 1
    # Its rate over its concentration, if the counts were concentrations, at the flow of the bundle's
    # instrument.
    ml_per_s: PositiveFloat | None = None
    volume_uncertainty: NonNegativeFloat = 0


class FieldModel(StrictModel):
    # A row for each axis, with a weight for each of a pulse's summary codes and logits.
    axes: tuple[tuple[Coordinate, ...], ...] = Field(default=(), max_length=MAX_AXES)
    cells: tuple[Cell, ...] = Field(default=(), max_length=MAX_CELLS)
    background: Background | None = None
    # Per class.
    references: tuple[ReferenceFit, ...] = ()

    def check(self, classes: int, features: int, margin_bins: int) -> None:
        """A model with no cells yet is one that is still being fitted."""
        if not self.cells:
            return
        if {len(row) for row in self.axes} != {features + classes + 1}:
            raise ValueError(f"each axis must weigh {features} summary values and {classes + 1} logits")
        for cell in self.cells:
            if max(cell.output, cell.label) > classes or cell.margin_bin >= margin_bins:
                raise ValueError("a cell names an output or a margin bin that the model lacks")
            if len(cell.centre) != len(self.axes):
                raise ValueError(f"each cell's centre must have {len(self.axes)} coordinates")
        vectors = (
            (self.background.mean, self.background.mean_error, *self.background.modes)
            if self.background
            else ()
        )
        if vectors and ({*map(len, vectors)} != {len(self.cells)} or len(self.references) != classes):
            raise ValueError("the background must have a share for each cell, and each class a reference")
