"""From a node's settings to an image, a card or an installer. All is checked before anything is built."""

import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from edge.console import progress
from edge.contracts.errors import PolarpulseError
from edge.contracts.links import SECRETS_FILE
from edge.updates.watched import require_watched_classes
from edge.updates.workable import require_workable
from host.deploy.keys import owner_public_key
from host.deploy.ssh import Address
from host.flash import network, ssh_keys
from host.flash.bench import build_on
from host.flash.building import built_wheels, cross_build, is_built, require_cross_tools
from host.flash.clocks import clock_named
from host.flash.folders import Card, Installer
from host.flash.image import Image
from host.flash.lacks import lacks
from host.flash.machine import ACCOUNT
from host.flash.manifest import Manifest
from host.flash.node_files import Template, trust_files
from host.flash.payload import pack
from host.flash.pins import PiSettings, pi_settings
from host.flash.system_files import system_files
from host.flash.systems import System, system_named
from host.flash.wheels import choose_wheels

KNOWN_HOSTS = "known_hosts"


@dataclass(frozen=True)
class Choices:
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
    bench: Address | None = None


@dataclass(frozen=True)
class Flashed:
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


def flash(node: Template, target: Image | Card | Installer, choices: Choices, dry_run: bool) -> Flashed:
    if choices.daq and node.settings.adc:
        raise PolarpulseError("--daq: node.toml has an [adc], and a node reads one source; remove either")
    require_workable(node.settings, node.instrument, piped=bool(choices.daq))
    require_watched_classes(node.settings.alerts, node.model.manifest.classes if node.model else None)
    boot = target.boot_files()
    system = boot.system if boot else system_named(choices.system)
    manifest = _manifest(node, system, choices, on_card=boot is not None)
    settings, private, connections = _system_files(choices)
    known_hosts = None
    # A machine that is running has a host key that its owner knows.
    if boot:
        private[ssh_keys.HOST_KEY], known_hosts = ssh_keys.new_host_key(node.hostname)
        settings |= ssh_keys.HOST_KEY_FILES
    public = {f"system/{name}": text.encode() for name, text in settings.items()}
    public |= {f"node/{name}": content for name, content in node.public_files().items()}
    secret = {f"system/{name}": content for name, content in private.items()}
    if node.secrets is not None:
        secret[f"node/{SECRETS_FILE}"] = node.secrets
    if choices.wheels or not dry_run:
        public |= {f"wheels/{wheel.name}": wheel.read_bytes() for wheel in _wheels(system, choices)}
    elif not (choices.bench or is_built(system)):
        require_cross_tools(system)
    boot_files = boot.changed(manifest) if boot else {}
    if not dry_run:
        public |= {f"node/{name}": content for name, content in trust_files(owner_public_key()).items()}
        if known_hosts:
            public[KNOWN_HOSTS] = f"{known_hosts}\n".encode()
        target.write(pack(manifest, public, secret), boot_files)
    return Flashed(
        written=not dry_run,
        hostname=node.hostname,
        user=choices.user,
        system=system.name,
        first_boot=None if boot is None else "cloud-init" if boot.cloud_init else "systemd",
        model_id=node.model.model_id if node.model else None,
        config_lines=manifest.config_lines,
        cmdline=boot_files["cmdline.txt"].decode(errors="replace").strip() if boot else None,
        files=sorted(public),
        secrets=sorted(secret),
        known_hosts=None if dry_run else known_hosts,
        lacks=list(lacks(node, choices.clocks, connections, bool(choices.daq))),
    )


def _manifest(node: Template, system: System, choices: Choices, on_card: bool) -> Manifest:
    if not re.fullmatch("[a-z][a-z0-9_-]{0,30}", choices.user) or choices.user in ("root", ACCOUNT):
        raise PolarpulseError(
            f"--user {choices.user}: give a login name in lower case, not root or {ACCOUNT}"
        )
    if choices.country is not None and not re.fullmatch("[A-Za-z]{2}", choices.country):
        raise PolarpulseError(f"--country {choices.country}: give two letters, such as NO or US")
    for name in choices.clocks:
        clock_named(name)
    if system.extra != "pi" and choices.clocks:
        raise PolarpulseError("--clock sets up a Pi; leave it out, and set a Jetson's clock source there")
    pi = pi_settings(node.settings, choices.clocks) if system.extra == "pi" else PiSettings([], [])
    radio = [f"cfg80211.ieee80211_regdom={choices.country.upper()}"] if choices.country else []
    return Manifest(
        id=uuid.uuid4().hex,
        hostname=node.hostname,
        user=choices.user,
        ssh_keys=ssh_keys.read_public_keys(choices.ssh_keys),
        python=system.python,
        on_card=on_card,
        config_lines=pi.config_lines,
        # After a panic, or with no root to mount, the board starts again rather than wait for a keyboard.
        add_arguments=["spidev.bufsiz=65536", "panic=10", *radio],
        drop_arguments=pi.drop_arguments,
        sha256={},
    )


def _system_files(choices: Choices) -> tuple[dict[str, str], dict[str, bytes], list[str]]:
    """Those that anyone may read, those that are secret, and the type of each network connection."""
    public = system_files(choices.daq)
    for name in choices.clocks:
        public |= clock_named(name).files
    connections = [network.read_connection(path) for path in choices.connections]
    if choices.wifi is not None:
        connections.append(("wifi", network.wifi_connection(choices.wifi, choices.wifi_passphrase)))
    kinds = [kind for kind, _ in connections]
    if {"wifi", "802-11-wireless"} & set(kinds):
        if choices.country is None:
            raise PolarpulseError("Wi-Fi needs --country, such as NO or US, for the channels that it may use")
        public |= network.RADIO_FILES
    private = {
        f"{network.CONNECTIONS}/polarpulse-{number}.nmconnection": content
        for number, (_, content) in enumerate(connections, 1)
    }
    return public, private, kinds


def _wheels(system: System, choices: Choices) -> list[Path]:
    if choices.wheels:
        return choose_wheels(choices.wheels, system)
    with progress(f"Building the wheels for {system.name}", None):
        return built_wheels(system, partial(build_on, choices.bench) if choices.bench else cross_build)
