"""`host export`, and the options that `host report` shares with it."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from edge.console import JsonFlag, report
from edge.contracts.errors import PolarpulseError
from host.cli.arrow import start_without_pandas
from host.cli.options import NodeArgument

StartOption = Annotated[
    str | None, typer.Option(metavar="TIME", help="From this time: 2026-06-01 or 2026-06-01T14:30, in UTC.")
]
EndOption = Annotated[str | None, typer.Option(metavar="TIME", help="Up to this time, which is left out.")]
RunOption = Annotated[int | None, typer.Option(help="Only this run.")]


# Not a StrEnum: every command's module loads on a Jetson's Python 3.10, where `deploy-model` is needed.
class Per(str, Enum):
    PARTICLE = "particle"
    INTERVAL = "interval"
    HOUR = "hour"
    DAY = "day"


def export(
    node: NodeArgument,
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="A table (.csv, .parquet), NetCDF (.nc) or FCS (.fcs).")
    ],
    per: Annotated[
        Per | None,
        typer.Option(help="What a row stands for. Default: a particle; in .nc or ashore, an interval."),
    ] = None,
    start: StartOption = None,
    end: EndOption = None,
    run: RunOption = None,
    site: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE", help="Set a key of node.toml's [site], such as depth_m=2; may be repeated."
        ),
    ] = None,
    classes: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A classes.toml that names the taxa. Default: the model's own."),
    ] = None,
    waveforms: Annotated[
        bool,
        typer.Option("--waveforms", help="Write the raw waveforms kept in one run, by default the latest."),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a node's particles or concentrations to a file. The node may be running.

    Example: host export buoy --out june.nc --per hour --start 2026-06-01 --end 2026-07-01
    """
    from edge.records.reader import Records
    from host.deploy.copies import node_folder
    from host.export.formats import export_records, site_of
    from host.export.waveforms import export_waveforms
    from host.store.selection import RecordFilter

    start_without_pandas()
    if waveforms and (per or classes or site):
        raise PolarpulseError("--waveforms writes a row per sample; leave out --per, --classes and --site")
    span, changes = RecordFilter.of(start, end, run), dict(map(_key_and_value, site or ()))
    with Records(node_folder(node)) as records:
        if waveforms:
            count, what = export_waveforms(records, out, span), "waveforms"
        else:
            row = per.value if per else None
            count, what = export_records(records, out, span, row, site_of(records.node, changes), classes)
    report(
        {what: count, "out": str(out)},
        f"Wrote {count:,} {what[:-1] if count == 1 else what} to {out}.",
        as_json,
    )


def _key_and_value(option: str) -> tuple[str, str]:
    key, equals, value = option.partition("=")
    if not equals:
        raise PolarpulseError(f"--site {option}: write it as KEY=VALUE, such as --site latitude=54.18")
    return key.strip(), value.strip()
