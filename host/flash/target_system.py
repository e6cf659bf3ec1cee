"""The system that the installer changes, and our part of a Pi's config.txt and cmdline.txt.

Like all of the installer, this needs only the standard library.
"""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from edge.contracts.errors import PolarpulseError
from edge.contracts.files import replacing

ACCOUNT = "polarpulse"
DATA = "var/lib/polarpulse"
NODE = f"{DATA}/node"
# On the root. It takes the place of DATA if the records' partition fails.
SPARE = f"{DATA}-spare"
SOFTWARE = "opt/polarpulse"
LAUNCHER = f"{SOFTWARE}/launcher.pyz"
BOOT = "boot/firmware"
SERVICES = ("polarpulse-node.service", "polarpulse-link.service")
WIFI_UNIT = "polarpulse-wifi.service"
_BEGIN = "# polarpulse: `host flash` rewrites from here"
_END = "# polarpulse: to here"
_OURS = re.compile(f"^{re.escape(_BEGIN)}\r?\n.*?^{re.escape(_END)}(\r?\n|\\Z)", re.MULTILINE | re.DOTALL)


def run(*command: str | Path, feed: str = "", env: Mapping[str, str] | None = None) -> str:
    """The standard output of a program that must succeed."""
    done = subprocess.run(
        command,
        input=feed,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env={**os.environ, **(env or {})},
    )
    if done.returncode:
        last_words = (done.stderr.strip() or done.stdout.strip()).splitlines()[-3:]
        cause = " ".join(line.strip() for line in last_words) or f"exit status {done.returncode}"
        raise PolarpulseError(f"{Path(command[0]).name} failed: {cause}")
    return done.stdout


def write_file(path: Path, content: bytes, mode: int) -> None:
    """Replace a file whole, and never let it be seen with a wider mode."""
    with replacing(path) as scratch:
        scratch.touch(mode)
        scratch.write_bytes(content)


def shred(path: Path) -> None:
    """Deleting alone would leave the content in the file system's free space."""
    if path.exists():
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
            file.flush()
            os.fsync(file.fileno())
        path.unlink()


@dataclass(frozen=True)
class TargetSystem:
    root: Path

    @property
    def booted(self) -> bool:
        """Whether this is the running system, rather than one that is mounted or entered by chroot."""
        return self.root == Path("/") and Path("/run/systemd/system").is_dir()

    def read(self, name: str) -> str:
        path = self.root / name
        return path.read_bytes().decode("utf-8", "surrogateescape") if path.exists() else ""

    def write(self, name: str, text: str, mode: int = 0o644) -> None:
        if text != self.read(name):
            write_file(self.root / name, text.encode("utf-8", "surrogateescape"), mode)

    def entry(self, database: str, name: str) -> list[str] | None:
        """The fields of a line of /etc/passwd, group or shadow."""
        rows = (line.split(":") for line in self.read(f"etc/{database}").splitlines())
        return next((row for row in rows if row[0] == name), None)

    def chown(self, path: Path, user: str) -> None:
        account = self.entry("passwd", user)
        assert account is not None
        run("chown", "--recursive", "--no-dereference", f"{account[2]}:{account[3]}", path)

    def set_units(self, verb: str, *units: str) -> None:
        """Enable or mask units for later boots."""
        run("systemctl", f"--root={self.root}", verb, *units)

    def systemctl(self, *words: str) -> None:
        if self.booted:
            run("systemctl", *words)

    def flush(self, name: str = "") -> None:
        run("sync", "--file-system", self.root / name)


def with_config(config: str, lines: Sequence[str]) -> str:
    """Replace our block of config.txt, and keep the rest."""
    # Without [all], lines fall under the last filter above them.
    block = "\n".join([_BEGIN, "[all]", *lines, "[all]", _END, ""])
    if _OURS.search(config):
        return _OURS.sub(lambda _: block, config)
    return config + ("\n" if config.endswith("\n") else "\n\n") + block


def with_arguments(cmdline: str, add: Sequence[str], drop: Sequence[str]) -> str:
    """`drop` holds patterns for whole arguments. One that is added replaces any of the same name."""
    patterns = [*drop, *(re.escape(word.partition("=")[0]) + "=.*" for word in add)]
    kept = [word for word in cmdline.split() if not any(re.fullmatch(each, word) for each in patterns)]
    # The firmware reads the first line only.
    return " ".join([*kept, *add]) + "\n"
