"""`host collect`."""

import signal
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from edge.console import JsonFlag, report


def collect(
    store: Annotated[
        Path,
        typer.Argument(metavar="STORE", help="A folder, which gets one for each buoy.", show_default=False),
    ],
    sources: Annotated[
        list[str],
        typer.Option(
            "--from",
            metavar="SOURCE",
            help="A broker as mqtts://HOST, or a file or folder of Iridium payloads. May be repeated.",
        ),
    ],
    once: Annotated[bool, typer.Option("--once", help="Take what is waiting, then end.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Gather what buoys send into a store, which report, export and dashboard read. Nothing is stored twice.

    Example: host collect fleet --from mqtts://broker.example.org
    """
    from host.collect import collector
    from host.store.folders import SET_ASIDE_FOLDER

    stop = threading.Event()
    with ExitStack() as handlers:
        # Not the node's set, as Windows has no SIGHUP.
        for number in (signal.SIGINT, signal.SIGTERM):
            handlers.callback(signal.signal, number, signal.signal(number, lambda *_: stop.set()))
        result = collector.collect(store, sources, once, stop)
    text = (
        f"Stored in {store}: intervals {result['interval']:,}, alerts {result['alert']:,}, "
        f"layers of the sample {result['sample']:,}, "
        f"waveforms {result['waveform']:,}, Iridium messages {result['summary']:,}."
    )
    if result["set_aside"]:
        text += f" Set aside {result['set_aside']:,}: {store / SET_ASIDE_FOLDER} says why."
    report(dict(result), text, as_json)
    if result["not_stored"]:
        raise typer.Exit(1)
