"""The options that say what to simulate."""

from pathlib import Path
from typing import Annotated

import typer

from edge.contracts.errors import PolarpulseError

InstrumentOption = Annotated[
    str,
    typer.Option("--instrument", metavar="INSTRUMENT", help="seawater, aerosol, aerosol-17 or a TOML file."),
]
SeedOption = Annotated[int, typer.Option("--seed", help="The same seed gives the same samples.")]
MixtureOption = Annotated[
    str | None,
    typer.Option(
        "--mixture", metavar="NAME[=WEIGHT],...", help="The classes present. Default: all, in equal shares."
    ),
]
RateOption = Annotated[
    float | None,
    typer.Option("--rate", help="Particles per second; 0 is a blank. Default: 50 in water, 2000 in air."),
]
EvenFlag = Annotated[bool, typer.Option("--evenly-spaced", help="Space particles evenly, not at random.")]
ScenarioOption = Annotated[
    Path | None,
    typer.Option(
        "--scenario",
        metavar="FILE",
        help="coastal, urban-air, or a TOML file of particles, hardware and changes over time.",
    ),
]


def parse_mixture(text: str | None) -> dict[str, float] | None:
    if text is None:
        return None
    mixture: dict[str, float] = {}
    for part in text.split(","):
        name, given, weight = (piece.strip() for piece in part.partition("="))
        if name in mixture:
            raise PolarpulseError(f"--mixture: names '{name}' twice; give each class once")
        try:
            mixture[name] = float(weight) if given else 1.0
        except ValueError:
            raise PolarpulseError(f"--mixture: '{part}' has no numeric weight; write {name}=2") from None
    return mixture
