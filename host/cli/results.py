"""The commands that read a node's records: `host export`, `report`, `charts`, `dashboard` and `unknowns`."""

from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from edge.console import JsonFlag, format_table, report
from edge.contracts.errors import PolarpulseError
from host.cli.options import NodeArgument

StartOption = Annotated[
    str | None,
    typer.Option(
        metavar="TIME",
        help="Start at this time, such as 2026-06-01 or 2026-06-01T14:30. It is in UTC unless you give "
        "a zone.",
    ),
]
EndOption = Annotated[str | None, typer.Option(metavar="TIME", help="End just before this time.")]
ModelOption = Annotated[
    str | None,
    typer.Option(
        metavar="MODEL",
        help="Work the concentrations out again with this model, from the node's random sample of pulses.",
    ),
]
RunOption = Annotated[int | None, typer.Option(help="Take only this run. A node numbers its runs from 1.")]
ZoneOption = Annotated[
    str | None,
    typer.Option(
        metavar="ZONE",
        help="The time zone of days, --start and --end, such as Europe/Berlin or +02:00. Default: UTC.",
    ),
]
StoreArgument = Annotated[
    str,
    typer.Argument(
        metavar="NODE|STORE",
        help="A node folder, ssh://USER@HOST[/FOLDER], or a store of `host collect`.",
        show_default=False,
    ),
]
ReplayOption = Annotated[
    str | None,
    typer.Option(
        "--instrument",
        metavar="INSTRUMENT",
        help="The instrument that made the recording, if you give a recording in place of a node.",
    ),
]


def opened(
    source: str, instrument: str | None, model: str | None = None, may_be_store: bool = False
) -> AbstractContextManager[Path]:
    """The folder of a node, or of one into which a recording has been replayed."""
    from edge.contracts.instrument import load_instrument
    from host.deploy.mirror import node_folder
    from host.training.models import load_model

    if Path(source).is_file():
        from host.explore.recording import as_node

        bundle = load_model(model) if model else None
        if not (known := instrument or (bundle.manifest.instrument if bundle else None)):
            raise PolarpulseError(f"{source}: is no node's folder, and a recording needs --instrument")
        return as_node(Path(source), load_instrument(known), bundle)
    if instrument:
        raise PolarpulseError(f"{source}: --instrument is for a recording; a node knows its own")
    return nullcontext(Path(source) if may_be_store and "://" not in source else node_folder(source))


# Not a StrEnum: every command's module loads on a Jetson's Python 3.10, where `deploy-model` is needed.


class Per(str, Enum):
    PARTICLE = "particle"
    INTERVAL = "interval"
    HOUR = "hour"
    DAY = "day"


def export(
    node: StoreArgument,
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="A table (.csv, .parquet), NetCDF (.nc) or FCS (.fcs).")
    ],
    per: Annotated[
        Per | None,
        typer.Option(help="What a row stands for. Default: a particle; for NetCDF or a store, an interval."),
    ] = None,
    start: StartOption = None,
    end: EndOption = None,
    run: RunOption = None,
    timezone: ZoneOption = None,
    per_volume: Annotated[
        str | None,
        typer.Option(
            metavar="mL|L|cm3|m3", help="The volume that concentrations are given per. Default: mL."
        ),
    ] = None,
    site: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE",
            help="Set a key of node.toml's [site] for this export, such as depth_m=2. May be repeated.",
        ),
    ] = None,
    classes: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A classes.toml that gives taxa, biovolume, carbon or mass. Default: the model's own.",
        ),
    ] = None,
    sizes: Annotated[
        bool,
        typer.Option("--sizes", help="Give size distributions. A table then has a row for each size bin."),
    ] = False,
    sizes_from: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Give size distributions by the [sizing] of this instrument file, for every run.",
        ),
    ] = None,
    waveforms: Annotated[
        bool,
        typer.Option("--waveforms", help="Write the raw waveforms kept in one run, by default the latest."),
    ] = False,
    model: ModelOption = None,
    gate: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Give the concentration inside this gate, from the node's random sample of pulses.",
        ),
    ] = None,
    instrument: ReplayOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write results as CSV, Parquet, NetCDF or FCS.

    A node gives particles or concentrations. A store gives the concentrations of all its nodes. You may
    also give a recording in place of a node, with --model or --instrument.

    Example: host export buoy --out june.nc --per hour --start 2026-06-01 --end 2026-07-01

    Example: host export fleet --out season.nc --per day --timezone Europe/Berlin --per-volume L
    """
    from edge.contracts.settings import read_node_instrument
    from edge.records.reader import Records
    from host.explore.gates import GateLabeller, read_gate
    from host.export.formats import Export
    from host.export.spool import Request
    from host.export.waveforms import export_waveforms
    from host.store.filters import RecordFilter
    from host.store.grid import zone_named
    from host.store.intervals import IntervalStore
    from host.training.models import load_model

    if waveforms and (per or classes or site or per_volume or sizes or sizes_from):
        raise PolarpulseError(
            "--waveforms writes a row per sample; leave out --per, --sizes, --classes and such"
        )
    if sum(map(bool, (waveforms, model, gate))) > 1:
        raise PolarpulseError("--waveforms, --model and --gate each choose what is written; give one of them")
    zone, changes = zone_named(timezone), dict(map(_key_and_value, site or ()))
    wanted = RecordFilter.of(start, end, run, zone)
    bundle, region = load_model(model) if model else None, read_gate(gate) if gate else None

    def relabelled(records: Records, cached: bool) -> IntervalStore:
        labeller = GateLabeller(region, read_node_instrument(records.node)) if region else None
        return IntervalStore(records, cached=cached, model=bundle, labeller=labeller)

    with opened(node, instrument, model, may_be_store=not waveforms) as folder:
        if waveforms:
            with Records(folder) as records:
                result: dict[str, Any] = {"waveforms": export_waveforms(records, out, wanted)}
        else:
            open_store = relabelled if model or gate else IntervalStore
            request = Request(wanted, site=changes, open_store=open_store, sizes=sizes)
            result = Export(folder, request, zone, per_volume, classes, sizes_from).write(
                out, per.value if per else None
            )
    what, count = next(iter(result.items()))
    if per in (Per.HOUR, Per.DAY):
        what = f"{per.value}s"
    nodes = f" of {result['nodes']:,} node{'s' * (result['nodes'] != 1)}" if "nodes" in result else ""
    text = f"Wrote {count:,} {what[:-1] if count == 1 else what}{nodes} to {out}."
    report(result | {"out": str(out)}, text, as_json)


def _key_and_value(option: str) -> tuple[str, str]:
    key, equals, value = option.partition("=")
    if not equals:
        raise PolarpulseError(f"--site {option}: write it as KEY=VALUE, such as --site latitude=54.18")
    return key.strip(), value.strip()


def write_report(
    node: StoreArgument,
    out: Annotated[
        Path, typer.Option(metavar="FILE.html", help="The page to write. It needs no other file.")
    ],
    start: StartOption = None,
    end: EndOption = None,
    run: RunOption = None,
    timezone: ZoneOption = None,
    model: ModelOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a web page of a node's or a store's results.

    It shows concentrations, flags, pulses and health. A store's nodes are side by side.

    Example: host report buoy --out june.html --start 2026-06-01 --end 2026-07-01
    """
    from host.deploy.mirror import node_folders
    from host.store.filters import RecordFilter
    from host.store.grid import zone_named
    from host.training.models import load_model

    zone, bundle, nodes = zone_named(timezone), load_model(model) if model else None, node_folders(node)
    wanted = RecordFilter.of(start, end, run, zone)
    if len(nodes) > 1:
        from host.export.spool import Request
        from host.store.intervals import IntervalStore
        from host.web.fleet_report import write_fleet_report

        request = Request(wanted, open_store=partial(IntervalStore, model=bundle))
        result = write_fleet_report(Path(node), nodes, request, zone, out, bundle)
    else:
        from host.web.node_report import write_node_report

        info = write_node_report(nodes[0], wanted, out, bundle)
        result = {"intervals": info.count, "origin": info.origin}
    report(result | {"out": str(out)}, f"Wrote {out} (origin: {result['origin']}).", as_json)


def charts(
    page: Annotated[Path, typer.Argument(metavar="PAGE.html", help="A page that `host` wrote.")],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="The folder that gets a file for each chart.")],
    png: Annotated[bool, typer.Option("--png", help="Write PNG at 300 dpi in place of PDF.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Save each chart of a report as PDF or PNG, for a paper.

    Example: host charts june.html --out figures
    """
    from host.web.markup import save_charts

    files = save_charts(page, out, "png" if png else "pdf")
    report({"files": [*map(str, files)]}, "\n".join(map(str, files)), as_json)


def dashboard(
    folder: Annotated[
        str,
        typer.Argument(
            metavar="STORE|NODE|RECORDING",
            help="A store of `host collect`, a node folder, ssh://USER@HOST (copied once, at the start) or "
            "a recording.",
            show_default=False,
        ),
    ],
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to serve on. 0 takes any free one.")
    ] = 8050,
    listen: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS",
            help="The address to serve on. There is no login, so anyone who reaches it can read the pages.",
        ),
    ] = "127.0.0.1",
    model: ModelOption = None,
    instrument: ReplayOption = None,
    gates: Annotated[Path, typer.Option(metavar="FOLDER", help="Where Explore saves gates.")] = Path("gates"),
) -> None:
    """Serve live pages of a store, a node or a recording.

    Its Explore page plots the particles, and lets you draw gates around groups of them. A recording needs
    --model or --instrument.

    Example: host dashboard fleet

    Example: host dashboard harbour.wav --model seawater
    """
    from host.training.models import load_model
    from host.web.dashboard.app import serve

    # A recording is labelled as it is replayed.
    bundle = load_model(model) if model and not Path(folder).is_file() else None
    with opened(folder, instrument, model, may_be_store=True) as node:
        copied_from = None if node == Path(folder) else folder
        serve(node, listen, port, copied_from=copied_from, instrument=instrument, model=bundle, gates=gates)


def unknowns(
    node: NodeArgument,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="A new folder, for the page and the clusters.")],
    cluster: Annotated[
        list[int] | None,
        typer.Option(
            metavar="N", min=1, help="Instead, make FOLDER a class folder of this cluster. May be repeated."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Sort a node's unknown particles into clusters.

    It writes a page to look at, and class folders to train on.

    Example: host unknowns buoy --out review

    Example: host unknowns buoy --cluster 2 --out cultures/wild-strain
    """
    from host.deploy.mirror import node_folder
    from host.web.unknowns import PAGE, export_unknowns

    result = export_unknowns(node_folder(node), out, cluster or ())
    rows: list[list[object]] = [["cluster", "waveforms", "median height", "median width (s)"]]
    rows += [
        [each["cluster"], f"{each['waveforms']:,}", f"{each['height']:.3g}", f"{each['width_s']:.3g}"]
        for each in result["clusters"]
    ]
    done = f"Wrote the class folder {out}" if cluster else f"Wrote {out / PAGE} and a class folder for each"
    kept = (
        f"Pulses that model {result['model_id']} rejects, or of a rising population, kept from "
        f"{result['first_utc']} to {result['last_utc']}:"
    )
    origins = ", ".join(result["origins"])
    report(dict(result), f"{kept}\n{format_table(rows)}\n{done} (origin {origins}).", as_json)
