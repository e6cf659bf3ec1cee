"""`host report`."""

from pathlib import Path
from typing import Annotated

import typer

from edge import console
from host.cli.export import EndOption, RunOption, StartOption
from host.cli.options import NodeArgument


def report(
    node: NodeArgument,
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="The page, which needs no other file.")],
    start: StartOption = None,
    end: EndOption = None,
    run: RunOption = None,
    as_json: console.JsonFlag = False,
) -> None:
    """Show a node's concentrations, flags, pulses and health on one web page. The node may be running.

    Example: host report buoy --out june.html --start 2026-06-01 --end 2026-07-01
    """
    from host.deploy.copies import node_folder
    from host.store.selection import RecordFilter
    from host.web.node_report import write_node_report

    span = RecordFilter.of(start, end, run)
    survey = write_node_report(node_folder(node), span, out)
    origin = ", ".join(survey.origins())
    result = {"intervals": survey.intervals, "origin": origin, "out": str(out)}
    console.report(result, f"Wrote {out} (origin: {origin}).", as_json)
