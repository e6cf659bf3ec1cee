"""Recognising Raspberry Pi OS by its boot partition, and having it start the installer.

Both hooks fire at every boot, and the installer does nothing once it has finished. So a first boot that is
cut short is taken up again, and the board never rewrites cmdline.txt, without which it cannot boot.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from edge.contracts.errors import PolarpulseError
from host.flash.payload import FOLDER, INSTALLER, PayloadManifest
from host.flash.target_system import BOOT, with_arguments, with_config
from host.flash.wheels import BOOKWORM, TRIXIE, OperatingSystem

STOCK_CMDLINE = "cmdline.stock"
_INSTALLER = f"/{BOOT}/{FOLDER}/{INSTALLER}"
_FIRST_WITH_CLOUD_INIT = "2025-11-24"
# Each system's own first boot, which would give the whole card to the root and rewrite cmdline.txt.
_RESIZERS = {"init=/usr/lib/raspberrypi-sys-mods/firstboot": BOOKWORM, "resize": TRIXIE}
# Never a desktop. Without this, systemd.run would start nothing but the installer.
_CONSOLE = "systemd.unit=multi-user.target"
_SYSTEMD_HOOK = (
    f"systemd.run={_INSTALLER}",
    # The default is to power off.
    "systemd.run_success_action=none",
    "systemd.run_failure_action=none",
    "systemd.wants=kernel-command-line.service",
)
_USER_DATA = f"""\
#cloud-config
# Written by `host flash`. The installer sets the name, accounts, keys and partitions.
users: []
preserve_hostname: true
ssh_deletekeys: false
growpart:
  mode: "off"
resize_rootfs: false
# Unlike runcmd, this runs again after a power cut.
bootcmd:
  - [systemd-run, --no-block, --unit=polarpulse-setup, /usr/bin/python3, {_INSTALLER}]
"""
_META_DATA = "dsmode: local\ninstance-id: polarpulse\n"


@dataclass(frozen=True)
class BootFiles:
    system: OperatingSystem
    cloud_init: bool
    config: str
    cmdline: str
    stock_cmdline: str

    def changed(self, manifest: PayloadManifest) -> dict[str, bytes]:
        """In the order to write them: cmdline.txt is last, because it sets the rest going."""
        add = [*manifest.add_arguments, _CONSOLE, *(() if self.cloud_init else _SYSTEMD_HOOK)]
        files = {
            STOCK_CMDLINE: self.stock_cmdline,
            "config.txt": with_config(self.config, manifest.config_lines),
            **({"meta-data": _META_DATA, "user-data": _USER_DATA} if self.cloud_init else {}),
            "cmdline.txt": with_arguments(self.cmdline, add, [*manifest.drop_arguments, *_RESIZERS]),
        }
        return {name: text.encode("utf-8", "surrogateescape") for name, text in files.items()}


def recognise(source: object, names: Collection[str], read: Callable[[str], bytes]) -> BootFiles:
    def text(name: str) -> str:
        return read(name).decode("utf-8", "surrogateescape") if name in names else ""

    def refuse(cause: str) -> PolarpulseError:
        return PolarpulseError(f"{source}: {cause}")

    if not {"config.txt", "cmdline.txt", "issue.txt"} <= set(names):
        raise refuse("not Raspberry Pi OS's boot partition, which has config.txt, cmdline.txt and issue.txt")
    if "kernel8.img" not in names or {"kernel.img", "kernel7.img", "kernel7l.img"} & set(names):
        raise refuse("is 32-bit Raspberry Pi OS; use the 64-bit one")
    if "initramfs8" not in names:
        raise refuse("is older than Bookworm; use Bookworm or Trixie")
    user_data, cmdline = text("user-data"), text("cmdline.txt")
    has_settings = "`host flash`" not in user_data and re.search(r"^\s*[^#\s]", user_data, re.MULTILINE)
    if has_settings or {"firstrun.sh", "custom.toml", "rpi-preseed.toml"} & set(names):
        raise refuse("has first-boot settings of its own; write it again with Imager's customisation off")
    if "overlayroot=" in cmdline:
        raise refuse("has a read-only root, which would forget the installation; take overlayroot= out first")
    stock = text(STOCK_CMDLINE) or cmdline
    system = next((_RESIZERS[word] for word in stock.split() if word in _RESIZERS), None)
    if system is None:
        raise refuse("has been booted; write the card again, or use --installer and run that on the Pi")
    released = re.search(r"\d{4}-\d\d-\d\d", text("issue.txt"))
    recent = released is None or released[0] >= _FIRST_WITH_CLOUD_INIT
    return BootFiles(
        system, system is TRIXIE and recent and "user-data" in names, text("config.txt"), cmdline, stock
    )
