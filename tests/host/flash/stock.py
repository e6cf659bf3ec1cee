"""Stand-ins for Raspberry Pi OS's boot partition and image, with its file names, arguments and layout."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.programs import need

CONFIG = (
    b"# K\xf8ge harbour\r\ndtparam=audio=on\nauto_initramfs=1\ndtoverlay=vc4-kms-v3d\n\n[cm4]\notg_mode=1"
)
ARGUMENTS = (
    "console=serial0,115200 console=tty1 root=PARTUUID=5eed1234-02 rootfstype=ext4 fsck.repair=yes rootwait"
)
RELEASES = {
    "bookworm": ("2025-11-24", "quiet init=/usr/lib/raspberrypi-sys-mods/firstboot"),
    "early-trixie": ("2025-10-01", "resize"),
    "trixie": ("2025-12-04", "resize"),
}
BOOT_START, BOOT_SECTORS, ROOT_SECTORS = 2048, 69_632, 2048


def boot_partition(release, folder):
    date, last_arguments = RELEASES[release]
    files = {
        "config.txt": CONFIG,
        "cmdline.txt": f"{ARGUMENTS} {last_arguments}\n".encode(),
        "issue.txt": f"Raspberry Pi reference {date}\nGenerated using pi-gen, stage2\n".encode(),
        **dict.fromkeys(("kernel8.img", "kernel_2712.img", "initramfs8"), b"not a real one"),
    }
    if release == "trixie":
        files["user-data"] = b"#cloud-config\n\n## An example:\n#hostname: pi\n"
        files["meta-data"] = b"dsmode: local\ninstance_id: rpios-image\n"
        files["network-config"] = b"#network:\n#  version: 2\n"
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def tool(program, *words, **options):
    return subprocess.run(
        [need(str(program)), *map(str, words)], capture_output=True, text=True, check=True, **options
    ).stdout


def image(release, path):
    root_start = BOOT_START + BOOT_SECTORS
    with path.open("wb") as file:
        file.seek(512 * root_start)
        file.write(b"the root file system".ljust(512 * ROOT_SECTORS, b"."))
    table = f"label-id: 0x5eed1234\n{BOOT_START},{BOOT_SECTORS},c\n{root_start},{ROOT_SECTORS},83\n"
    tool("sfdisk", "--no-tell-kernel", "--no-reread", path, input=table)
    tool("mkfs.vfat", "-F", 32, "-s", 1, "-n", "bootfs", "--offset", BOOT_START, path, BOOT_SECTORS // 2)
    mtool("mcopy", path, *boot_partition(release, path.with_suffix(".boot")).iterdir(), "::")
    return path


def mtool(name, path, *words):
    return tool(
        name, "-i", f"{path}@@{512 * BOOT_START}", *words, env=os.environ | {"MTOOLS_SKIP_CHECK": "1"}
    )


if __name__ == "__main__":
    boot_partition(sys.argv[1], Path(sys.argv[2]))
