"""`edge scope`."""

import os
import sys
from dataclasses import asdict

from edge.cli.options import NodeArgument, SecondsOption, SourceOption
from edge.console import JsonFlag, report
from edge.contracts.errors import PolarpulseError


def scope(
    node: NodeArgument, source: SourceOption = None, seconds: SecondsOption = None, as_json: JsonFlag = False
) -> None:
    """Show each channel's level, noise and clipping, and the latest pulses, live. Nothing is recorded.

    Off a terminal it prints a line for each second, and with --json one reading when it ends.

    Example: edge scope buoy
    """
    from edge.bench.scope import labelling_watch, readings
    from edge.bench.session import opened_stream
    from edge.cli.scope_view import LINE_INTERVAL_S, draw_screen, print_lines
    from edge.contracts.settings import read_settings

    settings = read_settings(node)
    with opened_stream(node, settings, source) as (opened, _dark):
        watch = labelling_watch(node, settings, opened, LINE_INTERVAL_S)
        with watch.stopping_on_signals():
            if as_json:
                (whole,) = readings(watch, seconds, None)
            elif sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
                draw_screen(watch, seconds)
            else:
                print_lines(watch, seconds)
    if not watch.frames_read and watch.ending != "stopped":
        raise PolarpulseError(f"{opened.name}: gave no samples; check what feeds it")
    if as_json:
        report({"unit": opened.instrument.unit, "origin": opened.origin} | asdict(whole), "", as_json)
