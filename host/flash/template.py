"""What a new buoy takes from a node folder or a bench node, and what it would still lack."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from edge.contracts.bundle import Bundle
from edge.contracts.documents import read_toml
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument
from edge.contracts.links import BROKER_CA_FILE, SECRETS_FILE, MqttLink, Secrets
from edge.contracts.settings import NODE_NAME, NodeSettings, read_node_instrument, read_settings
from edge.updates.configuration import FILES, Configuration, ConfigurationChange
from edge.updates.version_store import installed_model_id, read_installed_model
from host.deploy.ssh import SshAddress, SshSession
from host.flash.pi_hardware import CLOCKS, HEADER_UART, UART_ON
from host.flash.provision import MODEL


@dataclass(frozen=True)
class NodeTemplate:
    """Settings, calibration, model and credentials. Never records, so never another node's UUID."""

    configuration: Configuration
    settings: NodeSettings
    instrument: Instrument
    model: Bundle | None
    broker_ca: bytes | None
    secrets: bytes | None
    # What belongs to one unit, and comes from a node of another name.
    borrowed: list[str]

    @property
    def hostname(self) -> str:
        return str(self.settings.name).lower().replace("_", "-").rstrip("-")

    def public_files(self) -> dict[str, bytes]:
        files = dict(zip(FILES, self.configuration, strict=True))
        if self.model:
            files[MODEL] = self.model.packed
        if self.broker_ca:
            files[BROKER_CA_FILE] = self.broker_ca
        return files


def from_folder(node: Path, name: str | None, credentials: Path | None) -> NodeTemplate:
    settings = read_settings(node)
    read_node_instrument(node)
    model_id = installed_model_id(node)
    model = read_installed_model(node, model_id) if model_id else None
    own_name = settings.name or node.resolve().name
    return _template(Configuration.of(node), model, name or own_name, own_name, credentials or node)


def from_bench(bench: SshAddress, name: str | None, credentials: Path | None) -> NodeTemplate:
    if name is None:
        raise PolarpulseError(f"{bench.text}: give --name, so that the new node is not taken for this one")
    with SshSession(bench) as session:
        files = session.configuration()
        return _template(files, session.model(), name, files.parsed()[0].name, credentials)


def _template(
    files: Configuration, model: Bundle | None, name: str, own_name: str | None, credentials: Path | None
) -> NodeTemplate:
    if not re.fullmatch(NODE_NAME, name):
        raise PolarpulseError(f"'{name}' cannot name a node; give --name with only letters, digits, - and _")
    if files.parsed()[0].name != name:
        files = ConfigurationChange(values={"name": name}).applied_to(files)
    settings, instrument = files.parsed()
    if model:
        model.require_fit(instrument)
    broker_ca = secrets = None
    if credentials:
        if not credentials.is_dir():
            raise PolarpulseError(f"{credentials}: not a folder; give the one that holds {SECRETS_FILE}")
        if (credentials / BROKER_CA_FILE).exists():
            broker_ca = (credentials / BROKER_CA_FILE).read_bytes()
        if (credentials / SECRETS_FILE).exists():
            secrets = _read_secrets(credentials / SECRETS_FILE)
    of_one_unit = {"calibration": instrument.calibration, "position": settings.site.latitude}
    borrowed = [what for what, value in of_one_unit.items() if value is not None and name != own_name]
    return NodeTemplate(files, settings, instrument, model, broker_ca, secrets, borrowed)


def _read_secrets(path: Path) -> bytes:
    content = path.read_bytes()
    try:
        read_toml(Secrets, path)
    except PolarpulseError:
        # The usual message would quote the value.
        keys = " and ".join(Secrets.model_fields)
        raise PolarpulseError(f"{path}: should be UTF-8 TOML with only {keys}, in quotes") from None
    return content


def readiness_warnings(
    node: NodeTemplate, clocks: Sequence[str], connections: Sequence[str], has_daq: bool
) -> Iterator[str]:
    """`connections` are NetworkManager's types."""
    settings = node.settings
    if has_daq:
        yield "The program that --daq runs, unless the board has it already."
    elif settings.daq and settings.daq.driver == "mcc":
        yield "libuldaq, which Debian does not package: build it on the board once, as docs/daq.md says."
    elif settings.converter is None:
        yield "A source, without which the node cannot start: `edge init --adc CHIP`, a [daq], or --daq here."
    if node.borrowed:
        yield f"Its own {' and '.join(node.borrowed)}: it has that of a node with another name."
    if node.model is None:
        yield "A model: particles are counted but not labelled until `host deploy-model` sends one."
    elif node.model.manifest.origin == "simulated":
        effect = (
            "its real labels are unproven" if settings.model.allow_simulated else "it labels no real signal"
        )
        yield f"A model trained on measured pulses: this one was trained on simulation, so {effect}."
    if node.instrument.calibration is None:
        yield "A calibration: `host calibrate` makes one."
    if node.instrument.flow is None:
        yield "A flow: with no [flow] in instrument.toml there are rates, but no concentrations."
    if settings.wet_end is None:
        yield "Control of the laser and pumps: node.toml has no [wet_end]."
    if settings.site.latitude is None:
        yield "A position for its exports: give latitude and longitude under [site] in node.toml."
    if not settings.links:
        yield "A link to shore: node.toml has no [[links]], so records leave only by SSH."
    for port in (link.to.partition("://")[2] for link in settings.links):
        if port in UART_ON:
            yield f"The header's UART: {port} is that on a {UART_ON[port]} only; use {HEADER_UART}."
    if any(isinstance(link, MqttLink) for link in settings.links):
        if node.secrets is None:
            yield f"A password for the broker: there is no {SECRETS_FILE}."
        if node.broker_ca is None:
            yield f"The broker's {BROKER_CA_FILE}, unless a public authority signed its certificate."
        if not connections:
            yield "A network for MQTT, unless it has Ethernet with DHCP: give --wifi or --network."
    if "gsm" in connections:
        yield "ModemManager, which Trixie's image leaves out: run `sudo apt install modemmanager` there once."
    if not clocks:
        yield "A clock: after a power cut the time is wrong until NTP is reached. Fit one and give --clock."
    yield from dict.fromkeys(CLOCKS[name].warning for name in clocks)
