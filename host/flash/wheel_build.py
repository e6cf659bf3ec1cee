"""Building the node's aarch64 wheels from this source, by cross-compiling or on a board, and caching them."""

import hashlib
import io
import json
import os
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import distribution
from pathlib import Path, PurePosixPath
from urllib.parse import urlparse
from urllib.request import url2pathname

from edge.console import progress
from edge.contracts.errors import PolarpulseError
from host.deploy.ssh import SshAddress, run_remote
from host.flash.target_system import run
from host.flash.wheels import BOOKWORM, OperatingSystem, choose_wheels, resolve

# Given the source's files and an empty folder, it leaves wheels there.
Builder = Callable[[dict[str, bytes], OperatingSystem, Path], None]

_COMPILER = "aarch64-linux-gnu-gcc"
_MIRROR = "http://deb.debian.org/debian"
_PACKAGES = ("cython_ext", "edge", "host", "hw_sim", "models")
_BUILD_PRODUCTS = (".so", ".pyd", ".pyc", ".c")
_DESCRIBE = "import platform, sys; print(platform.machine(), '%d.%d' % sys.version_info[:2])"
# /var/tmp, as /tmp may be in memory. $1 is the extra.
_BUILD = """\
set -e
work=$(mktemp -d -p /var/tmp)
trap 'rm -rf "$work"' EXIT
cd "$work"
mkdir source
tar -xC source
python3 -m venv build >&2
build/bin/python -m pip wheel --quiet --wheel-dir wheels "./source[$1]" >&2
tar -c wheels
"""


def wheels_for(system: OperatingSystem, ready: Path | None, bench: SshAddress | None) -> list[Path]:
    if ready:
        return choose_wheels(ready, system)
    with progress(f"Building the wheels for {system.name}", None):
        return built_wheels(system, partial(build_on, bench) if bench else cross_build)


def built_wheels(system: OperatingSystem, builder: Builder) -> list[Path]:
    """Until the source changes, every buoy of a fleet gets the same releases of everything."""
    source = source_files(source_folder())
    folder = _cached(system, source)
    if not folder.is_dir():
        cache = folder.parent
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            wheels = Path(scratch, "wheels")
            wheels.mkdir()
            builder(source, system, wheels)
            choose_wheels(wheels, system)
            for stale in cache.glob(f"{system.name}-*"):
                shutil.rmtree(stale)
            wheels.rename(folder)
    return choose_wheels(folder, system)


def is_built(system: OperatingSystem) -> bool:
    return _cached(system, source_files(source_folder())).is_dir()


def _cached(system: OperatingSystem, source: dict[str, bytes]) -> Path:
    fingerprint = hashlib.sha256(repr(source).encode()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "polarpulse", "wheels")
    return cache / f"{system.name}-{fingerprint}"


def source_folder() -> Path:
    """The checkout that this runs from, or that pip installed it from."""
    origin = json.loads(distribution("polarpulse").read_text("direct_url.json") or "{}").get("url", "")
    for folder in (Path(__file__).parents[2], Path(url2pathname(urlparse(origin).path) or __file__)):
        if (folder / "setup.py").is_file() and (folder / "cython_ext").is_dir():
            return folder
    raise PolarpulseError(
        "polarpulse's source is not here to build; install it from a clone, or give --wheels"
    )


def source_files(folder: Path) -> dict[str, bytes]:
    paths = [folder / name for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md")]
    paths += sorted(path for package in _PACKAGES for path in (folder / package).rglob("*"))
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in paths
        if path.is_file() and path.suffix not in _BUILD_PRODUCTS and "__pycache__" not in path.parts
    }


def require_cross_tools(system: OperatingSystem) -> None:
    otherwise = "give --from ssh://BOARD or --wheels DIR"
    if system.extra != "pi":
        raise PolarpulseError(f"wheels for {system.name} cannot be cross-built; {otherwise}")
    if not (shutil.which(_COMPILER) and shutil.which("mmdebstrap")):
        raise PolarpulseError(
            "cross-building needs Linux with the packages gcc-aarch64-linux-gnu, libc6-dev-arm64-cross, "
            f"mmdebstrap and debian-archive-keyring; install them, or {otherwise}"
        )


def cross_build(source: dict[str, bytes], system: OperatingSystem, wheels: Path) -> None:
    require_cross_tools(system)
    pip, tag = (sys.executable, "-m", "pip"), "cp" + system.python.replace(".", "")
    mirror = os.environ.get("POLARPULSE_DEBIAN_MIRROR", _MIRROR)
    with tempfile.TemporaryDirectory() as scratch:
        # From a copy, so that nothing built for one processor is taken for the other.
        tree, root = Path(scratch, "source"), Path(scratch, "root")
        for name, content in source.items():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            (tree / name).write_bytes(content)
        run(
            *("mmdebstrap", "--quiet", "--mode=chrootless", "--variant=extract", "--arch=arm64"),
            f"--include=libpython{system.python}-dev,libc6-dev",
            *(system.name, root, f"deb {mirror} {system.name} main"),
        )
        include = root / "usr/include"
        # The C headers of a newer laptop would have spidev ask for the scanf of glibc 2.38.
        libc = f"-isystem {include}/aarch64-linux-gnu -isystem" if system is BOOKWORM else "-idirafter"
        compiler = {
            "CC": _COMPILER,
            "LDSHARED": f"{_COMPILER} -shared",
            "CFLAGS": f"-O2 -I{include}/python{system.python} {libc} {include}",
            "_PYTHON_HOST_PLATFORM": "linux-aarch64",
        }
        build = (*pip, "wheel", "--no-deps", "--no-cache-dir", "--wheel-dir", wheels)
        run(*build, tree, env=compiler)
        # spidev publishes no wheels, and is tied to one Python: the board's, not the one that builds it.
        suffix = {"SETUPTOOLS_EXT_SUFFIX": f".cpython-{tag[2:]}-aarch64-linux-gnu.so"}
        run(*build, "--no-binary", "spidev", "spidev", env=compiler | suffix)
    (spidev,) = wheels.glob("spidev-*.whl")
    run(sys.executable, "-m", "wheel", "tags", "--remove", "--python-tag", tag, "--abi-tag", tag, spidev)
    download = (*pip, "download", "--only-binary=:all:", f"--python-version={system.python}")
    platforms = [f"--platform={platform}" for platform in system.platforms]
    # pip judges markers by this machine, so it can miss what only the board needs.
    asked: list[str] = []
    while (missing := resolve(wheels, system)[1]) and missing != asked:
        run(*download, *platforms, "--dest", wheels, *missing)
        asked = missing


def build_on(bench: SshAddress, source: dict[str, bytes], system: OperatingSystem, wheels: Path) -> None:
    """On a board that has a network, so that the laptop needs no compiler."""
    found = " ".join(run_remote(bench, ["python3", "-c", _DESCRIBE]).decode(errors="replace").split()[-2:])
    if found != f"aarch64 {system.python}":
        raise PolarpulseError(
            f"{bench.text}: builds for {found}, but {system.name} needs aarch64 with Python {system.python}; "
            "use the same system on both, or give --wheels"
        )
    sent = io.BytesIO()
    with tarfile.open(fileobj=sent, mode="w") as archive:
        for name, content in source.items():
            member = tarfile.TarInfo(name)
            # 1980 is as early as a wheel can date a file.
            member.size, member.mtime = len(content), 315_619_200
            archive.addfile(member, io.BytesIO(content))
    received = run_remote(bench, ["sh", "-c", _BUILD, "sh", system.extra], sent.getvalue())
    try:
        with tarfile.open(fileobj=io.BytesIO(received), mode="r:") as archive:
            for member in archive:
                if member.isfile() and (file := archive.extractfile(member)):
                    (wheels / PurePosixPath(member.name).name).write_bytes(file.read())
    except tarfile.TarError:
        raise PolarpulseError(
            f"{bench.text}: the wheels came back damaged; check that logging in there prints nothing"
        ) from None
