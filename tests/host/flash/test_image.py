import lzma
import shutil
import subprocess

import pytest

from host.flash.payload import Payload
from tests.host.flash import small_wheels, stock
from tests.host.flash.laptop import BROKER_PASSWORD
from tests.support.programs import need, needs

BOOT = slice(512 * stock.BOOT_START, 512 * (stock.BOOT_START + stock.BOOT_SECTORS))


@pytest.fixture
def image(laptop, tmp_path):
    return stock.image("trixie", tmp_path / "stock image.img")


def fsck(boot, tmp_path):
    (tmp_path / "boot.fat").write_bytes(boot)
    return subprocess.run([need("fsck.vfat"), "-n", tmp_path / "boot.fat"], capture_output=True).returncode


@needs("fsck.vfat")
def test_an_image_flashed_twice_is_clean_and_keeps_nothing_of_the_first_time(laptop, image, tmp_path):
    original, first, second = image.read_bytes(), tmp_path / "first.img", tmp_path / "second.img"
    laptop.flash("--image", image, "--out", first)
    assert BROKER_PASSWORD.encode() in first.read_bytes()
    (laptop.node / "secrets.toml").unlink()
    laptop.flash("--image", first, "--out", second, "--name", "south")

    flashed = second.read_bytes()
    assert fsck(flashed[BOOT], tmp_path) == 0
    assert BROKER_PASSWORD.encode() not in flashed
    assert (flashed[: BOOT.start], flashed[BOOT.stop :]) == (original[: BOOT.start], original[BOOT.stop :])
    assert image.read_bytes() == original
    assert second.stat().st_mode & 0o777 == 0o600
    stock.mtool("mcopy", second, "-s", "::polarpulse", "::config.txt", "::user-data", tmp_path)
    payload = Payload(tmp_path / "polarpulse")
    assert payload.manifest.hostname == "south"
    assert all(payload.verified(part) for part in ("wheels", "node", "system"))
    assert (tmp_path / "config.txt").read_bytes().count(b"dtparam=spi=on") == 1
    assert "bootcmd" in (tmp_path / "user-data").read_text()

    # The first table follows 32 reserved sectors.
    broken = bytearray(flashed[BOOT])
    broken[32 * 512 + 12 : 33 * 512] = bytes(500)
    assert fsck(broken, tmp_path) != 0


@needs("fsck.vfat")
def test_a_compressed_image_is_read_and_our_own_output_may_be_replaced(laptop, image, tmp_path):
    packed, out = tmp_path / "stock.img.xz", tmp_path / "north.img"
    packed.write_bytes(lzma.compress(image.read_bytes(), preset=0))
    laptop.flash("--image", packed, "--out", out, "--dry-run")
    assert not out.exists()
    laptop.flash("--image", image, "--out", out)
    laptop.flash("--image", packed, "--out", out)
    assert out.stat().st_size == image.stat().st_size
    assert fsck(out.read_bytes()[BOOT], tmp_path) == 0
    packed.write_bytes(packed.read_bytes()[:2000])
    assert "cut short" in laptop.refusal("--image", packed, "--out", out)


def test_no_stock_image_is_ever_overwritten(laptop, image, tmp_path):
    original = image.read_bytes()
    (tmp_path / "link.img").symlink_to(image)
    (tmp_path / "notes.img").write_text("mine")
    other = shutil.copy(image, tmp_path / "other.img")
    for out, cause in [
        (image, "is the stock image"),
        (tmp_path / "link.img", "is the stock image"),
        (other, "did not make it"),
        (tmp_path / "notes.img", "did not make it"),
        (tmp_path / "north.img.xz", "ends in .img"),
    ]:
        assert cause in laptop.refusal("--image", image, "--out", out)
    assert image.read_bytes() == other.read_bytes() == original


def test_a_failure_leaves_no_output(laptop, image, tmp_path, monkeypatch):
    out = ("--out", tmp_path / "out/north.img")
    laptop.wheels = small_wheels.wheelhouse(tmp_path / "large", {"large": bytes(36_000_000)})
    assert "MB are needed" in laptop.refusal("--image", image, *out)
    assert "not a disk image" in laptop.refusal("--image", laptop.node / "node.toml", *out)
    with image.open("r+b") as file:
        file.truncate(BOOT.stop + 512)
    assert "cut short" in laptop.refusal("--image", image, *out)
    monkeypatch.setenv("PATH", "")
    assert "needs mtools" in laptop.refusal("--image", image, *out)
    assert not list((tmp_path / "out").iterdir())
