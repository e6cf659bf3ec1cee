"""Real file systems of a test's own, to fill up and to cut the power to. Mounting them needs root."""

import fcntl
import os
import struct
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import pytest

from host.flash.partition import RECORDS_OPTIONS

# EXT4_IOC_SHUTDOWN with EXT4_GOING_FLAGS_NOLOGFLUSH: neither the journal nor the page cache is written.
_SHUT_DOWN, _WITHOUT_FLUSHING = 0x8004587D, 2
# The blocks of a large card, and nothing left for the kernel to write later.
_MKFS = ("mkfs.ext4", "-q", "-b", "4096", "-E", "lazy_itable_init=0,lazy_journal_init=0")


def _mount(*arguments):
    subprocess.run(["mount", *map(str, arguments)], check=True)


def _skip_unless_mounted(disk):
    """A mark for tests, decided by mounting one such disk before any of them runs."""
    try:
        with tempfile.TemporaryDirectory() as scratch, disk(Path(scratch, "probe")):
            return pytest.mark.skipif(False, reason="")
    except (OSError, subprocess.CalledProcessError) as error:
        return pytest.mark.skip(reason=f"cannot mount a file system here: {error}")


@cache
def needs_small_disk():
    return _skip_unless_mounted(lambda folder: small_disk(folder, 1))


@cache
def needs_card():
    return _skip_unless_mounted(Card)


@contextmanager
def small_disk(folder, megabytes):
    folder.mkdir()
    _mount("-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", folder)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def read_only_root(writable, *command):
    """The command, in a mount namespace of its own where it can write to one folder."""
    script = (
        'set -e; mount --bind "$0" "$0"; '
        'for each in / /tmp /var/tmp "$0/.."; '
        'do mount -o remount,bind,ro "$(findmnt -fno TARGET -T "$each")"; done; '
        'exec "$@"'
    )
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, writable, *command]


def needs_read_only_root():
    @contextmanager
    def probe(folder):
        folder.mkdir()
        yield subprocess.run(read_only_root(folder, "true"), check=True, capture_output=True)

    return _skip_unless_mounted(probe)


def fill(disk):
    """As another program would, to the last block. Call it again to take what has been freed since."""
    with suppress(OSError), (disk / "hog").open("ab", buffering=0) as hog:
        while hog.write(bytes(1 << 20)):
            pass


class Card:
    """An ext4 file system that keeps, through a cut, only what was synchronised."""

    def __init__(self, folder):
        self.folder, self._image = folder, folder.with_suffix(".img")

    def __enter__(self):
        self.folder.mkdir()
        subprocess.run([*_MKFS, self._image, "400M"], check=True, capture_output=True)
        _mount("-o", f"loop,{RECORDS_OPTIONS}", self._image, self.folder)
        return self

    def __exit__(self, *_):
        subprocess.run(["umount", "--lazy", self.folder], check=True)
        self._image.unlink()

    def cut_power(self):
        descriptor = os.open(self.folder, os.O_RDONLY)
        fcntl.ioctl(descriptor, _SHUT_DOWN, struct.pack("I", _WITHOUT_FLUSHING))
        os.close(descriptor)

    def restore_power(self):
        subprocess.run(["umount", self.folder], check=True)
        # A mount namespace elsewhere can keep the dead file system alive, and its image would mount as that.
        copy = self._image.with_suffix(".copy")
        subprocess.run(["cp", "--sparse=always", self._image, copy], check=True)
        copy.replace(self._image)
        _mount("-o", f"loop,{RECORDS_OPTIONS}", self._image, self.folder)
