"""Switching off what a killed process left on, from whatever is left of the node's folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import NonNegativeInt, model_validator

from edge.acquire.gpio import claim_lines
from edge.contracts.documents import StrictModel, read_json, read_toml
from edge.contracts.errors import PolarpulseError
from edge.contracts.files import write_atomically
from edge.contracts.settings import SETTINGS_FILE
from edge.contracts.wet_end import WetEndSettings
from edge.contracts.wiring import GpioChip

IN_USE_FILE = "wet-end-in-use.json"


class _Outputs(GpioChip):
    lines: dict[str, NonNegativeInt]

    @classmethod
    def of(cls, settings: WetEndSettings) -> "_Outputs":
        return cls(library=settings.library, chip_label=settings.chip_label, lines=settings.outputs)


class _WetEndTable(StrictModel):
    """node.toml without its other tables, so that a mistake in one of them does not keep the laser on."""

    wet_end: WetEndSettings | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, table: Any) -> Any:
        return {"wet_end": table.get("wet_end")}


class SwitchedOff(NamedTuple):
    # By their key in `[wet_end]`.
    lines: dict[str, int]
    problems: list[str]


@contextmanager
def noting_use(node: Path, settings: WetEndSettings) -> Iterator[None]:
    """Keep the lines in a file while they may be on: node.toml may be changed or damaged meanwhile."""
    # A full disk must not stop the sampling, and node.toml still names the lines.
    with suppress(OSError, PolarpulseError):
        write_atomically(node / IN_USE_FILE, _Outputs.of(settings).model_dump_json().encode())
    try:
        yield
    finally:
        _forget_use(node)


def switch_off(node: Path) -> SwitchedOff:
    """Drive every known output low, the laser first. One that fails does not stop the rest."""
    done = SwitchedOff({}, [])
    try:
        outputs = _known_outputs(node)
    except PolarpulseError as error:
        return SwitchedOff({}, [f"{error}; the laser's line is not known, so cut its supply"])
    if outputs is None:
        return done
    for role, line in outputs.lines.items():
        try:
            with ExitStack() as cleanup:
                claim_lines(outputs, {role: (line, False)}, "wet_end", cleanup)
            done.lines[role] = line
        except PolarpulseError as error:
            done.problems.append(str(error))
    if not done.problems:
        _forget_use(node)
    return done


def _known_outputs(node: Path) -> _Outputs | None:
    with suppress(PolarpulseError):
        return read_json(_Outputs, node / IN_USE_FILE)
    settings = read_toml(_WetEndTable, node / SETTINGS_FILE).wet_end
    return _Outputs.of(settings) if settings else None


def _forget_use(node: Path) -> None:
    with suppress(OSError):
        (node / IN_USE_FILE).unlink()
