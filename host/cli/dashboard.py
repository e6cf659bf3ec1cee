"""`host dashboard`."""

from pathlib import Path
from typing import Annotated

import typer


def dashboard(
    folder: Annotated[
        str,
        typer.Argument(
            metavar="STORE|NODE",
            help="A store of `host collect`, a node folder, or ssh://USER@HOST (copied at the start).",
            show_default=False,
        ),
    ],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8050,
    listen: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Beyond this machine, anyone who reaches it can read.")
    ] = "127.0.0.1",
) -> None:
    """Serve a live web page of a fleet, or of one node with its latest pulses. It changes no record.

    Example: host dashboard fleet
    """
    from host.deploy.copies import node_folder
    from host.web.dashboard.server import serve

    serve(node_folder(folder) if "://" in folder else Path(folder), listen, port)
