"""A command writes over no file that it reads, and over none that it was not given unless it made it."""

from collections.abc import Callable, Collection, Mapping
from os.path import realpath
from pathlib import Path

from edge.contracts.errors import PolarpulseError


def require_apart(option: str, out: Path, others: Mapping[Path, str], own_suffixes: Collection[str]) -> None:
    """`others` are the command's other paths, each with what it is.

    A folder may hold the command's earlier output beside what it reads, so there the suffix decides.
    """
    if out.is_dir():
        return
    for other, role in others.items():
        if _is_same(out, other):
            raise PolarpulseError(f"{out}: is {role} itself; give {option} another name")
        is_within = out.exists() and Path(realpath(out)).is_relative_to(realpath(other))
        if is_within and out.suffix.lower() not in own_suffixes:
            raise PolarpulseError(f"{out}: is part of {role}; give {option} another name")


def _is_same(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return realpath(one) == realpath(other)


def require_own(path: Path, is_own: Callable[[bytes], bool]) -> None:
    """For a file that a command writes unasked. `is_own` is shown the start of the one that is there."""
    if not path.exists():
        return
    if path.is_file():
        with path.open("rb") as file:
            if is_own(file.read(1 << 20)):
                return
    raise PolarpulseError(
        f"{path}: would be overwritten, and is not as this command left it; move it, or choose another name"
    )
