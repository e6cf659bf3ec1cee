"""From a node's settings to an image, a card or an installer. The checks come before any building."""

import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from edge.contracts.errors import PolarpulseError
from edge.contracts.links import SECRETS_FILE
from edge.updates.signing import owner_public_key, trust_files
from edge.updates.validation import require_watched_classes, validate_settings
from host.deploy.ssh import SshAddress
from host.flash.media import DiskImage, InstallerFolder, MountedCard
from host.flash.payload import PayloadManifest, launcher_program, pack
from host.flash.pi_hardware import CLOCKS, PiSettings, pi_settings
from host.flash.software import Build
from host.flash.system_files import (
    CONNECTIONS,
    HOST_KEY,
    HOST_KEY_FILES,
    RADIO_FILES,
    new_host_key,
    read_connection,
    read_public_keys,
    system_files,
    wifi_connection,
)
from host.flash.target_system import ACCOUNT, LAUNCHER
from host.flash.template import NodeTemplate, readiness_warnings
from host.flash.wheel_build import is_built, require_cross_tools, wheels_for
from host.flash.wheels import OperatingSystem, system_named

KNOWN_HOSTS = "known_hosts"


@dataclass(frozen=True)
class FlashOptions:
    user: str
    ssh_keys: Sequence[Path] = ()
    wifi: str | None = None
    wifi_passphrase: str = field(default="", repr=False)
    country: str | None = None
    connections: Sequence[Path] = ()
    clocks: Sequence[str] = ()
    daq: str | None = None
    system: str | None = None
    wheels: Path | None = None
    bench: SshAddress | None = None


@dataclass(frozen=True)
class FlashResult:
    """It names secrets, and holds none."""

    written: bool
    hostname: str
    user: str
    system: str
    # "cloud-init", "systemd", or None for an installer folder.
    first_boot: str | None
    model_id: str | None
    config_lines: list[str]
    cmdline: str | None
    files: list[str]
    secrets: list[str]
    known_hosts: str | None
    lacks: list[str]


def flash(
    node: NodeTemplate,
    target: DiskImage | MountedCard | InstallerFolder,
    options: FlashOptions,
    dry_run: bool,
) -> FlashResult:
    if options.daq and node.settings.converter:
        raise PolarpulseError(
            "--daq: node.toml has an [adc] or a [daq], and a node reads one source; remove either"
        )
    validate_settings(node.settings, node.instrument, piped=bool(options.daq))
    require_watched_classes(node.settings.alerts, node.model.manifest.classes if node.model else None)
    boot = target.boot_files()
    system = boot.system if boot else system_named(options.system)
    manifest = _manifest(node, system, options, on_card=boot is not None)
    settings, private, connections = _system_files(options)
    known_hosts = None
    # A machine that is running has a host key that its owner knows.
    if boot:
        private[HOST_KEY], known_hosts = new_host_key(node.hostname)
        settings |= HOST_KEY_FILES
    public = {f"system/{name}": text.encode() for name, text in settings.items()}
    public[f"system/{LAUNCHER}"] = launcher_program()
    public |= {f"node/{name}": content for name, content in node.public_files().items()}
    secret = {f"system/{name}": content for name, content in private.items()}
    if node.secrets is not None:
        secret[f"node/{SECRETS_FILE}"] = node.secrets
    if options.wheels or not dry_run:
        wheels = wheels_for(system, options.wheels, options.bench)
        public |= {f"wheels/{wheel.name}": wheel.read_bytes() for wheel in wheels}
    elif not (options.bench or is_built(system)):
        require_cross_tools(system)
    boot_files = boot.changed(manifest) if boot else {}
    if not dry_run:
        public |= {f"node/{name}": content for name, content in trust_files(owner_public_key()).items()}
        if known_hosts:
            public[KNOWN_HOSTS] = f"{known_hosts}\n".encode()
        Build.of(wheels).remember(system)
        target.write(pack(manifest, public, secret), boot_files)
    return FlashResult(
        written=not dry_run,
        hostname=node.hostname,
        user=options.user,
        system=system.name,
        first_boot=None if boot is None else "cloud-init" if boot.cloud_init else "systemd",
        model_id=node.model.model_id if node.model else None,
        config_lines=manifest.config_lines,
        cmdline=boot_files["cmdline.txt"].decode(errors="replace").strip() if boot else None,
        files=sorted(public),
        secrets=sorted(secret),
        known_hosts=None if dry_run else known_hosts,
        lacks=list(readiness_warnings(node, options.clocks, connections, bool(options.daq))),
    )


def _manifest(
    node: NodeTemplate, system: OperatingSystem, options: FlashOptions, on_card: bool
) -> PayloadManifest:
    if not re.fullmatch("[a-z][a-z0-9_-]{0,30}", options.user) or options.user in ("root", ACCOUNT):
        raise PolarpulseError(
            f"--user {options.user}: give a login name in lower case, not root or {ACCOUNT}"
        )
    if options.country is not None and not re.fullmatch("[A-Za-z]{2}", options.country):
        raise PolarpulseError(f"--country {options.country}: give two letters, such as NO or US")
    for name in options.clocks:
        if name not in CLOCKS:
            raise PolarpulseError(f"--clock {name}: not one of {', '.join(CLOCKS)}")
    if system.extra != "pi" and options.clocks:
        raise PolarpulseError("--clock sets up a Pi; leave it out, and set a Jetson's clock source there")
    pi = pi_settings(node.settings, options.clocks) if system.extra == "pi" else PiSettings([], [])
    radio = [f"cfg80211.ieee80211_regdom={options.country.upper()}"] if options.country else []
    return PayloadManifest(
        id=uuid.uuid4().hex,
        hostname=node.hostname,
        user=options.user,
        ssh_keys=read_public_keys(options.ssh_keys),
        python=system.python,
        on_card=on_card,
        config_lines=pi.config_lines,
        # After a panic, or with no root to mount, the board starts again rather than wait for a keyboard.
        add_arguments=["spidev.bufsiz=65536", "panic=10", *radio],
        drop_arguments=pi.drop_arguments,
        sha256={},
    )


def _system_files(options: FlashOptions) -> tuple[dict[str, str], dict[str, bytes], list[str]]:
    """Those that anyone may read, those that are secret, and the type of each network connection."""
    public = system_files(options.daq)
    for name in options.clocks:
        public |= CLOCKS[name].files
    connections = [read_connection(path) for path in options.connections]
    if options.wifi is not None:
        connections.append(("wifi", wifi_connection(options.wifi, options.wifi_passphrase)))
    kinds = [kind for kind, _ in connections]
    if {"wifi", "802-11-wireless"} & set(kinds):
        if options.country is None:
            raise PolarpulseError("Wi-Fi needs --country, such as NO or US, for the channels that it may use")
        public |= RADIO_FILES
    private = {
        f"{CONNECTIONS}/polarpulse-{number}.nmconnection": content
        for number, (_, content) in enumerate(connections, 1)
    }
    return public, private, kinds
