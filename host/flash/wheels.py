"""The systems that a node can run on, and the wheels that it needs there, as its own Python would choose."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from email.parser import BytesHeaderParser
from pathlib import Path

from packaging.requirements import Requirement
from packaging.tags import compatible_tags, cpython_tags
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version

from edge import __version__
from edge.contracts.archives import unzip
from edge.contracts.errors import PolarpulseError

MAX_WHEEL_BYTES = 256 << 20


@dataclass(frozen=True)
class OperatingSystem:
    name: str
    python: str
    # The second part of glibc's version.
    glibc: int
    # polarpulse's extra for this board.
    extra: str

    @property
    def platforms(self) -> list[str]:
        """The wheel tags that run here, best first."""
        versioned = [f"manylinux_2_{minor}_aarch64" for minor in range(self.glibc, 16, -1)]
        return [*versioned, "manylinux2014_aarch64", "linux_aarch64"]


BOOKWORM = OperatingSystem("bookworm", "3.11", 36, "pi")
TRIXIE = OperatingSystem("trixie", "3.13", 41, "pi")
SYSTEMS = (
    BOOKWORM,
    TRIXIE,
    OperatingSystem("jetpack6", "3.10", 35, "jetson"),
    OperatingSystem("jetpack7", "3.12", 39, "jetson"),
)


def system_named(name: str | None) -> OperatingSystem:
    for system in SYSTEMS:
        if system.name == name:
            return system
    raise PolarpulseError(f"--installer needs --system, one of {', '.join(each.name for each in SYSTEMS)}")


def choose_wheels(folder: Path, system: OperatingSystem) -> list[Path]:
    if not folder.is_dir():
        raise PolarpulseError(f"{folder}: no such folder of wheels")
    chosen, missing = resolve(folder, system)
    if missing:
        raise PolarpulseError(
            f"{folder}: has no aarch64 wheel for Python {system.python} ({system.name}) of "
            f"{', '.join(missing)}; `pip wheel '.[{system.extra}]'` on such a board makes them all"
        )
    for wheel in chosen:
        if wheel.name.endswith("-linux_aarch64.whl") and (needed := _newest_glibc(wheel)) > system.glibc:
            raise PolarpulseError(
                f"{wheel.name}: needs glibc 2.{needed}, and {system.name} has 2.{system.glibc}; build it on "
                "that system, with --from ssh://BOARD"
            )
    return chosen


def resolve(folder: Path, system: OperatingSystem) -> tuple[list[Path], list[str]]:
    """The wheels to install, and the requirements that none of them meets."""
    offered = _runnable(folder, system)
    board = {
        "python_version": system.python,
        "python_full_version": f"{system.python}.0",
        "implementation_name": "cpython",
        "platform_python_implementation": "CPython",
        "platform_machine": "aarch64",
        "platform_system": "Linux",
        "sys_platform": "linux",
        "os_name": "posix",
    }
    chosen: dict[str, tuple[Version, Path]] = {}
    missing, followed = set(), set()
    wanted = [Requirement(f"polarpulse[{system.extra}]=={__version__}")]
    while wanted:
        need = wanted.pop(0)
        name = canonicalize_name(need.name)
        candidates = [chosen[name]] if name in chosen else offered.get(name, [])
        fitting = [each for each in candidates if need.specifier.contains(each[0], prereleases=True)]
        if not fitting:
            missing.add(f"{need.name}{need.specifier}")
            continue
        chosen[name] = max(fitting)
        for extra in ("", *need.extras):
            if (name, extra) not in followed:
                followed.add((name, extra))
                needs = _requirements(chosen[name][1])
                wanted += [n for n in needs if not n.marker or n.marker.evaluate(board | {"extra": extra})]
    return sorted(path for _, path in chosen.values()), sorted(missing)


def _runnable(folder: Path, system: OperatingSystem) -> dict[str, list[tuple[Version, Path]]]:
    python = tuple(map(int, system.python.split(".")))
    interpreter = f"cp{python[0]}{python[1]}"
    supported = {
        *cpython_tags(python, [interpreter], system.platforms),
        *compatible_tags(python, interpreter, system.platforms),
    }
    offered: dict[str, list[tuple[Version, Path]]] = {}
    # macOS leaves ._NAME beside each file on a memory stick.
    for path in folder.glob("[!.]*.whl"):
        try:
            name, release, _, tags = parse_wheel_filename(path.name)
        except InvalidWheelFilename:
            raise PolarpulseError(
                f"{path}: not the name of a wheel; restore it, or remove the file"
            ) from None
        if tags & supported:
            offered.setdefault(name, []).append((release, path))
    return offered


def _newest_glibc(wheel: Path) -> int:
    """Of a wheel whose tag does not say. A library names the versions that it needs in plain text."""
    with reading_wheel(wheel):
        libraries = b"".join(unzip(wheel.read_bytes(), MAX_WHEEL_BYTES, r".*\.so").values())
    return max(map(int, re.findall(rb"\0GLIBC_2\.(\d+)", libraries)), default=0)


def _requirements(wheel: Path) -> list[Requirement]:
    with reading_wheel(wheel):
        (metadata,) = unzip(wheel.read_bytes(), MAX_WHEEL_BYTES, r"[^/]+\.dist-info/METADATA").values()
        return [
            Requirement(line)
            for line in BytesHeaderParser().parsebytes(metadata).get_all("Requires-Dist", [])
        ]


@contextmanager
def reading_wheel(wheel: Path) -> Iterator[None]:
    try:
        yield
    except ValueError:
        raise PolarpulseError(f"{wheel}: not a whole wheel; copy or build it again") from None
