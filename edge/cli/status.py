"""`edge status`."""

from typing import Annotated

import typer

from edge.cli.options import NodeArgument
from edge.console import JsonFlag, report


def status(
    node: NodeArgument,
    events: Annotated[
        int, typer.Option(min=0, max=10_000, help="How many of the latest events to show.")
    ] = 5,
    as_json: JsonFlag = False,
) -> None:
    """Show a node's model, counts and health, whether or not it is running.

    Example: edge status buoy
    """
    from edge.contracts.settings import require_own_node
    from edge.runtime.status import describe_status, node_status

    require_own_node(node)
    result = node_status(node, events)
    report(result, describe_status(result), as_json)
