"""Where a payload is written: a copy of a disk image, a mounted card, or a folder for a running machine.

Images are changed with mtools, which needs no root and no loop device.
"""

import lzma
import re
import shutil
import struct
import tempfile
from collections.abc import Mapping
from io import BufferedIOBase
from pathlib import Path

from edge.console import progress
from edge.contracts.errors import PolarpulseError
from edge.contracts.files import replacing
from host.flash.first_boot import STOCK_CMDLINE, BootFiles, recognise
from host.flash.payload import FOLDER, INSTALLER, MANIFEST, SECRETS, STATUS
from host.flash.target_system import run, shred, write_file

_FAT_TYPES = (0x06, 0x0B, 0x0C, 0x0E)
_CHUNK_BYTES = 1 << 20


class DiskImage:
    def __init__(self, stock: Path, out: Path) -> None:
        self._stock, self._out = stock, out
        if not shutil.which("mcopy"):
            raise PolarpulseError(
                "changing an image needs mtools; install it, or write the card and use --card"
            )
        self._start, self._boot_end, self._end = _layout(stock)
        self._check_out()

    def boot_files(self) -> BootFiles:
        with tempfile.TemporaryDirectory() as scratch:
            image, copy = self._stock, Path(scratch, "file")
            if self._stock.suffix == ".xz":
                image = Path(scratch, "boot.img")
                self._copy(image, self._boot_end)
            boot = _FatPartition(image, self._start)

            def read(name: str) -> bytes:
                boot.run("mcopy", "-n", f"::{name}", copy)
                return copy.read_bytes()

            return recognise(self._stock, boot.names(), read)

    def write(self, payload: Mapping[str, bytes], boot_files: Mapping[str, bytes]) -> None:
        with replacing(self._out) as image, tempfile.TemporaryDirectory() as scratch:
            # It will hold secrets.
            image.touch(0o600)
            self._copy(image, self._end)
            boot = _FatPartition(image, self._start)
            if FOLDER in boot.names():
                if SECRETS in boot.names(FOLDER):
                    boot.blank(f"{FOLDER}/{SECRETS}")
                boot.run("mdeltree", f"::{FOLDER}")
            files = {f"{FOLDER}/{name}": content for name, content in payload.items()} | dict(boot_files)
            for name, content in files.items():
                Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, name).write_bytes(content)
            free = int(re.sub(r"\D", "", boot.run("mdir", "::").strip().splitlines()[-1]))
            require_room(self._stock, files, free)
            boot.run("mcopy", "-s", "-Q", "-D", "o", *sorted(Path(scratch).iterdir()), "::")

    def _check_out(self) -> None:
        out = self._out
        if out.exists() and out.samefile(self._stock):
            raise PolarpulseError(f"{out}: is the stock image, which is never changed; give another --out")
        if out.suffix != ".img" or (out.exists() and not out.is_file()):
            raise PolarpulseError(
                f"{out}: give a file that ends in .img; Raspberry Pi Imager writes the card"
            )
        if out.exists():
            try:
                ours = STOCK_CMDLINE in _FatPartition(out, _layout(out)[0]).names()
            except PolarpulseError:
                ours = False
            if not ours:
                raise PolarpulseError(f"{out}: exists, and `host flash` did not make it; give another --out")

    def _copy(self, to: Path, length: int) -> None:
        """Up to the end of a partition, leaving holes for zeros."""
        with _opened(self._stock) as source, to.open("wb") as copy, progress("Copying", length) as advance:
            while (left := length - copy.tell()) > 0:
                chunk = _read(self._stock, source, min(left, _CHUNK_BYTES))
                if chunk == bytes(len(chunk)):
                    copy.seek(len(chunk), 1)
                else:
                    copy.write(chunk)
                advance(len(chunk))
            copy.truncate()


def require_room(where: Path, files: Mapping[str, bytes], free_bytes: int) -> None:
    # Files take whole clusters, and the board adds a note of its own.
    needed = sum(len(content) + 8192 for content in files.values()) + 65536
    if needed > free_bytes:
        raise PolarpulseError(
            f"{where}: the boot partition has {free_bytes / 1e6:.1f} MB free, and {needed / 1e6:.1f} MB are "
            "needed; use a fresh image, or --installer"
        )


class _FatPartition:
    def __init__(self, image: Path, start: int) -> None:
        self._image, self._start = image, start

    def run(self, tool: str, *words: str | Path) -> str:
        try:
            # mtools would otherwise refuse a partition that is not a whole number of floppy tracks.
            return run(tool, "-i", f"{self._image}@@{self._start}", *words, env={"MTOOLS_SKIP_CHECK": "1"})
        except PolarpulseError as error:
            raise PolarpulseError(f"{self._image}: {error}") from None

    def names(self, folder: str = "") -> set[str]:
        return {Path(line).name for line in self.run("mdir", "-b", "-a", f"::{folder}").splitlines()}

    def blank(self, name: str) -> None:
        """Zero a file where it lies, since deleting it leaves its clusters as they are."""
        spans = re.findall(r"<(\d+)(?:-(\d+))?>", self.run("mshowfat", f"::{name}"))
        with self._image.open("r+b") as image:
            image.seek(self._start)
            sector, per_cluster, reserved, fats, root_entries, fat16, fat32 = struct.unpack_from(
                "<11xHBHBH3xH12xI", image.read(512)
            )
            data = self._start + (reserved + fats * (fat16 or fat32)) * sector + 32 * root_entries
            for first, last in spans:
                image.seek(data + (int(first) - 2) * per_cluster * sector)
                image.write(bytes((int(last or first) - int(first) + 1) * per_cluster * sector))


def _layout(image: Path) -> tuple[int, int, int]:
    """In bytes: the boot partition's start and end, and the end of the last partition."""
    with _opened(image) as source:
        record = _read(image, source, 512)
    partitions = list(struct.iter_unpack("<4xB3xII", record[446:510]))
    kind, start, sectors = partitions[0]
    if record[510:] != b"\x55\xaa" or kind not in _FAT_TYPES:
        raise PolarpulseError(f"{image}: not a disk image with a FAT boot partition; give a .img or .img.xz")
    return 512 * start, 512 * (start + sectors), 512 * max(first + size for _, first, size in partitions)


def _opened(image: Path) -> BufferedIOBase:
    return lzma.open(image) if image.suffix == ".xz" else image.open("rb")


def _read(image: Path, source: BufferedIOBase, length: int) -> bytes:
    try:
        chunk = source.read(length)
    except (lzma.LZMAError, EOFError):
        chunk = b""
    if len(chunk) < length:
        raise PolarpulseError(f"{image}: cut short or damaged; download it again")
    return chunk


class MountedCard:
    def __init__(self, boot: Path) -> None:
        if not boot.is_dir():
            raise PolarpulseError(f"{boot}: not a folder; give the place where the card's bootfs is mounted")
        self._boot, self._payload = boot, InstallerFolder(boot / FOLDER)

    def boot_files(self) -> BootFiles:
        names = {path.name for path in self._boot.iterdir()}
        return recognise(self._boot, names, lambda name: (self._boot / name).read_bytes())

    def write(self, payload: Mapping[str, bytes], boot_files: Mapping[str, bytes]) -> None:
        replaced = sum(path.stat().st_size for path in (self._boot / FOLDER).rglob("*") if path.is_file())
        require_room(self._boot, {**payload, **boot_files}, shutil.disk_usage(self._boot).free + replaced)
        self._payload.write(payload, {})
        for name, content in boot_files.items():
            write_file(self._boot / name, content, 0o644)


class InstallerFolder:
    _PARTS = ("wheels", "system", "node")

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        names = {path.name for path in folder.glob("[!.]*")}
        if folder.is_file() or (names and INSTALLER not in names):
            raise PolarpulseError(f"{folder}: exists, and `host flash` did not make it; give a new folder")

    def boot_files(self) -> None:
        return None

    def write(self, payload: Mapping[str, bytes], boot_files: Mapping[str, bytes]) -> None:
        # The manifest goes first and comes back last, so that half a payload is never installed.
        for name in (MANIFEST, STATUS):
            (self._folder / name).unlink(missing_ok=True)
        shred(self._folder / SECRETS)
        for part in self._PARTS:
            if (self._folder / part).exists():
                shutil.rmtree(self._folder / part)
        for name, content in payload.items():
            write_file(self._folder / name, content, 0o600 if name == SECRETS else 0o644)
