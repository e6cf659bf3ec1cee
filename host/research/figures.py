"""The research pages' own figures: camera frames and learning curves, drawn by Matplotlib."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase

MOST_PANELS = 24

_STYLE: dict[Any, Any] = {
    # A class's name is text, even with dollar signs in it, and the browser has the fonts to draw it.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "polarpulse",
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}
_LONGEST_LABEL = 32


@contextmanager
def drawing(height_inches: float, file: IO[bytes]) -> Iterator[Figure]:
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(10.5, height_inches), layout="constrained")
        yield figure
        figure.savefig(file, format="svg", dpi=130, metadata={"Date": None})


def short(name: str) -> str:
    """A long name would leave no room for the axes."""
    half = _LONGEST_LABEL // 2
    return name if len(name) <= _LONGEST_LABEL else f"{name[: half - 1]}…{name[-half:]}"


def panels(figure: FigureBase, count: int, columns: int, **sharing: Any) -> list[Axes]:
    columns = min(columns, count)
    grid = list(figure.subplots(math.ceil(count / columns), columns, squeeze=False, **sharing).flat)
    for at in range(count, len(grid)):
        grid[at].remove()
        grid[at - columns].xaxis.set_tick_params(labelbottom=True)
    return grid[:count]
