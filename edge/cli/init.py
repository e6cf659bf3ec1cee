"""`edge init`."""

from pathlib import Path
from typing import Annotated, get_args

import typer

from edge.cli.options import InstrumentOption, NodeArgument
from edge.contracts.wiring import Chip


def init(
    node: NodeArgument,
    instrument: InstrumentOption,
    adc: Annotated[
        str | None,
        typer.Option(metavar="CHIP", help=f"An SPI ADC to poll: {', '.join(get_args(Chip))}."),
    ] = None,
    owner_key: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The owner.pub of whoever may update this node over the air. Default: this user's.",
        ),
    ] = None,
) -> None:
    """Make a node folder with a commented node.toml.

    Example: edge init buoy --instrument seawater --adc ad7606c
    """
    from edge.console import note
    from edge.contracts.instrument import load_instrument
    from edge.contracts.links import OWNER_KEY_FILE
    from edge.contracts.outputs import require_own
    from edge.contracts.settings import SETTINGS_FILE, read_node_instrument
    from edge.runtime.folder import create_node
    from edge.updates.signing import trust_owner
    from edge.updates.signing_keys import owner_public_key, parse_public_key

    def key() -> bytes:
        return owner_key.read_bytes() if owner_key else owner_public_key()

    if owner_key:
        parse_public_key(owner_key.read_bytes(), owner_key)
    if not (node / SETTINGS_FILE).exists():
        require_own(node / OWNER_KEY_FILE, lambda found: found == key())
    create_node(node, instrument, adc)
    asked_hz, given_hz = load_instrument(instrument).sample_rate_hz, read_node_instrument(node).sample_rate_hz
    if given_hz != asked_hz:
        note(
            f"{node} will take {given_hz:,.0f} samples/s, not the instrument's {asked_hz:,.0f}: that is what "
            f"polling the {adc} should hold."
        )
    try:
        trust_owner(node, key())
    except OSError as error:
        # A service's user may have no home to keep a key in.
        note(
            f"{error.filename}: {error.strerror}, so {node} has no owner.pub and takes no update over the air"
        )
    print(f"Made the node {node}. Its settings are in {node / 'node.toml'}.")
