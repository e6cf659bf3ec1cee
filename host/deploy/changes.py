"""From the options of `host configure` to the change that it sends."""

from collections.abc import Sequence
from pathlib import Path

from edge.contracts.documents import StrictModel, read_text, read_toml
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument, instrument_file
from edge.contracts.settings import NodeSettings
from edge.updates.configuration import MAX_CHANGE_BYTES, Change

# No two nodes have the same.
_OF_ONE_NODE = ("name", "site.name", "site.latitude", "site.longitude", "calibration")


def describe_change(
    settings: Path | None, instrument: str | None, to_set: Sequence[str], to_unset: Sequence[str], force: bool
) -> Change:
    values: dict[str, str | None] = dict.fromkeys(to_unset)
    for option in to_set:
        key, equals, value = option.partition("=")
        if not equals or not key.strip():
            raise PolarpulseError(f"--set {option}: write it as KEY=VALUE, such as intervals.length_s=300")
        values[key.strip()] = value.strip()
    if not (settings or instrument or values):
        raise PolarpulseError("nothing to change: give --settings, --instrument, --set or --unset")
    return Change(
        settings=_checked_text(NodeSettings, settings) if settings else None,
        instrument=_checked_text(Instrument, instrument_file(instrument)) if instrument else None,
        values=values,
        force=force,
    )


def require_shareable(change: Change) -> None:
    if own := [key for key in _OF_ONE_NODE if change.sets(key)]:
        raise PolarpulseError(
            f"this would give several nodes the same {', '.join(own)}; leave that out, and each keeps its "
            "own, or configure them one at a time"
        )


def _checked_text(kind: type[StrictModel], path: Path) -> str:
    if path.is_file() and path.stat().st_size > MAX_CHANGE_BYTES // 4:
        raise PolarpulseError(f"{path}: larger than the {MAX_CHANGE_BYTES >> 12} kB allowed for settings")
    read_toml(kind, path)
    if not (text := read_text(path)).strip():
        raise PolarpulseError(f"{path}: is empty, which would undo every setting; --unset removes one")
    return text
