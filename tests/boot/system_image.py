"""A bootable stand-in for Raspberry Pi OS: Debian's arm64 packages, in a Pi's partitions and boot files.

Packages are unpacked and none is configured, so nothing of theirs runs here. In place of detectors, a
service plays a recording into ALSA's loopback, over and over.
"""

import lzma
import os
import shutil
import sys
from pathlib import Path

from host.flash.target_system import run
from tests.host.flash import stock

BOOT_OFFSET, _ROOT_OFFSET, _ROOT_BYTES = 8 << 20, 520 << 20, 2 << 30
RATE_HZ = 192_000
_PACKAGES = """alsa-utils base-files base-passwd bash busybox-static coreutils dash dbus dosfstools e2fsprogs
fdisk findutils grep hostname iproute2 kmod libc-bin libstdc++6 linux-image-arm64 mount netbase openssh-server
passwd procps python3 sed sudo systemd systemd-sysv tar tzdata udev util-linux"""
_EARLY_MODULES = ("virtio_pci", "virtio_blk", "crc32c_generic", "ext4", "i6300esb")
_INIT = """\
#!/busybox sh
/busybox mount -t devtmpfs dev /dev
for module in /modules/*; do /busybox insmod $module; done
until [ -e /dev/vda2 ]; do /busybox sleep 0.1; done
/busybox mount -t ext4 -o ro /dev/vda2 /root
exec /busybox switch_root /root /sbin/init
"""
_FILES = {
    "etc/fstab": """\
proc /proc proc defaults 0 0
PARTUUID=5eed1234-01 /boot/firmware vfat defaults 0 2
PARTUUID=5eed1234-02 / ext4 defaults,noatime 0 1
""",
    "etc/hostname": "raspberrypi\n",
    "etc/hosts": "127.0.0.1 localhost\n",
    "etc/machine-id": "",
    "etc/modules-load.d/loopback.conf": "snd-aloop\n",
    "etc/modprobe.d/loopback.conf": "options snd-aloop pcm_substreams=1\n",
    "etc/systemd/network/wired.network": "[Match]\nName=e*\n[Network]\nAddress=10.0.2.15/24\n",
    "etc/systemd/system/detectors.service": f"""\
[Unit]
Before=polarpulse-node.service
[Service]
ExecStart=/bin/sh -c 'while cat /srv/signal.raw; do :; done | \
aplay -D hw:Loopback,0 -t raw -f S16_LE -c 4 -r {RATE_HZ} --buffer-time 1000000'
CPUSchedulingPolicy=fifo
CPUSchedulingPriority=50
Restart=always
[Install]
WantedBy=multi-user.target
""",
    **{
        f"etc/pam.d/common-{part}": f"{part.partition('-')[0]} required pam_permit.so\n"
        for part in ("auth", "account", "password", "session", "session-noninteractive")
    },
}
# As in Raspberry Pi OS, but for the network, which there is NetworkManager's.
_CLOUD_CONFIG = """\
datasource_list: [NoCloud, None]
datasource: {NoCloud: {seedfrom: "file:///boot/firmware/"}}
network: {config: disabled}
"""
_CLOUD_UNITS = ("cloud-init-main", "cloud-init-local", "cloud-init-network", "cloud-config", "cloud-final")


def unpack(system, root):
    if root.exists():
        return
    scratch = root.with_suffix(".partial")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.parent.mkdir(parents=True, exist_ok=True)
    packages = _PACKAGES.split() + ["cloud-init"] * (system == "trixie")
    mirror = os.environ.get("POLARPULSE_DEBIAN_MIRROR", "http://deb.debian.org/debian")
    run(
        *("mmdebstrap", "--quiet", "--mode=chrootless", "--variant=extract", "--arch=arm64"),
        *(f"--include={','.join(packages)}", system, scratch, f"deb {mirror} {system} main"),
    )
    for name in ("bin", "lib", "sbin"):
        if not (scratch / name).is_symlink():
            run("cp", "--archive", "--link", "--force", scratch / name, scratch / "usr")
            shutil.rmtree(scratch / name)
            (scratch / name).symlink_to(f"usr/{name}")
    run("depmod", "--basedir", scratch, _kernel_version(scratch))
    # Bytecode is slow to make under emulation, and the same on any processor.
    library = scratch / f"usr/lib/python3.{sys.version_info.minor}"
    run(sys.executable, "-m", "compileall", "-q", "-s", scratch, "-p", "/", library)
    scratch.rename(root)


def write_image(system, unpacked, signal, image):
    """`signal` holds the frames that the detectors give, as int16."""
    root, boot = image.with_suffix(".root"), stock.boot_partition(system, image.with_suffix(".boot"))
    # Only /etc is changed in place.
    run("cp", "--archive", "--link", unpacked, root)
    shutil.rmtree(root / "etc")
    run("cp", "--archive", unpacked / "etc", root)
    _configure(system, root)
    (root / "srv/signal.raw").write_bytes(signal)
    shutil.copy(root / f"boot/vmlinuz-{_kernel_version(root)}", boot / "kernel8.img")
    _write_initramfs(root, image.with_suffix(".initramfs"), boot / "initramfs8")

    image.touch()
    os.truncate(image, _ROOT_OFFSET + _ROOT_BYTES)
    boot_bytes = _ROOT_OFFSET - BOOT_OFFSET
    rows = f"{BOOT_OFFSET // 512},{boot_bytes // 512},c\n{_ROOT_OFFSET // 512},{_ROOT_BYTES // 512},83\n"
    run("sfdisk", "--no-tell-kernel", "--no-reread", image, feed=f"label-id: 0x5eed1234\n{rows}")
    fat = ("-F", 32, "-s", 4, "-n", "bootfs", "--offset", BOOT_OFFSET // 512)
    stock.tool("mkfs.vfat", *fat, image, boot_bytes // 1024)
    run("mcopy", "-i", f"{image}@@{BOOT_OFFSET}", *boot.iterdir(), "::")
    ext4 = ("-q", "-F", "-L", "rootfs", "-E", f"offset={_ROOT_OFFSET},nodiscard", "-d", root)
    run("mkfs.ext4", *ext4, image, f"{_ROOT_BYTES // 1024}k")
    shutil.rmtree(root)


def _kernel_version(root):
    return next((root / "usr/lib/modules").iterdir()).name


def _configure(system, root):
    """What the packages' own scripts would have done."""
    for name in ("boot/firmware", "dev", "home", "proc", "root", "run", "srv", "sys", "tmp", "var/tmp"):
        (root / name).mkdir(parents=True, exist_ok=True)
    for name in ("tmp", "var/tmp"):
        (root / name).chmod(0o1777)
    if not (root / "var/run").is_symlink():
        shutil.rmtree(root / "var/run", ignore_errors=True)
        (root / "var/run").symlink_to("/run")
    for source, target in {
        "base-passwd/passwd.master": "passwd",
        "base-passwd/group.master": "group",
        "libc-bin/nsswitch.conf": "nsswitch.conf",
        "openssh/sshd_config": "ssh/sshd_config",
    }.items():
        shutil.copy(root / "usr/share" / source, root / "etc" / target)
    # With no RTC, systemd starts the clock at this file's time.
    files, units = _FILES | {"usr/lib/clock-epoch": ""}, ["systemd-networkd", "detectors"]
    if system == "trixie":
        files["etc/cloud/cloud.cfg.d/99_raspberry-pi.cfg"] = _CLOUD_CONFIG
        files["etc/ssl/certs/ca-certificates.crt"] = Path("/etc/ssl/certs/ca-certificates.crt").read_text()
        (root / "usr/bin/nc").symlink_to("nc.openbsd")
        units += _CLOUD_UNITS
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    # systemctl would pass an init script on to Perl, which is not there.
    shutil.rmtree(root / "etc/init.d")
    run("systemd-sysusers", f"--root={root}")
    run("systemd-sysusers", f"--root={root}", "--inline", "u sshd - - /run/sshd", "u messagebus -")
    for verb, names in {"enable": units, "mask": ["getty.target", "systemd-networkd-wait-online"]}.items():
        run("systemctl", f"--root={root}", verb, *names, env={"SYSTEMCTL_SKIP_SYSV": "1"})


def _write_initramfs(root, folder, archive):
    for name in ("dev", "modules", "root"):
        (folder / name).mkdir(parents=True)
    shutil.copy(root / "usr/bin/busybox", folder)
    (folder / "init").write_text(_INIT)
    (folder / "init").chmod(0o755)
    needed = run("modprobe", "-d", root, "-S", _kernel_version(root), "--show-depends", "-a", *_EARLY_MODULES)
    modules = dict.fromkeys(
        Path(line.split()[1]) for line in needed.splitlines() if line.startswith("insmod")
    )
    for number, module in enumerate(modules):
        content = lzma.decompress(module.read_bytes()) if module.suffix == ".xz" else module.read_bytes()
        (folder / f"modules/{number:02}.ko").write_bytes(content)
    names = "".join(f"{path.relative_to(folder)}\n" for path in sorted(folder.rglob("*")))
    run("cpio", "--create", "--format=newc", "--directory", folder, "-O", archive, feed=names)
