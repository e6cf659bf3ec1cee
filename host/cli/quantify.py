"""`host quantify` and `host unknowns`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from edge.console import JsonFlag, format_table, progress, report
from host.cli.options import ModelArgument, NodeArgument
from host.cli.reading import ArrayOption, ChannelsOption, LayoutOption, RateOption, UnitOption, reading_of
from host.cli.tables import RecordingArgument


def quantify(
    model: ModelArgument,
    recording: RecordingArgument,
    instrument: Annotated[
        str | None, typer.Option(metavar="INSTRUMENT", help="Default: the one that the model was trained on.")
    ] = None,
    compare: Annotated[
        bool,
        typer.Option("--compare", help="Add counting's error, strict thresholds and a distribution fit."),
    ] = False,
    array: ArrayOption = None,
    channels: ChannelsOption = None,
    rate_hz: RateOption = None,
    layout: LayoutOption = None,
    unit: UnitOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Estimate each class's share of the particles, corrected for the model's mistakes.

    Example: host quantify algae.pulsemodel harbour.wav
    """
    from host.export.quantify import quantify_source
    from host.readers.recordings import open_lab_recording
    from host.training.models import load_classifier

    reading = reading_of(array, channels, rate_hz, layout, unit)
    classifier, resolved = load_classifier(model, instrument)
    with (
        closing(open_lab_recording(recording, resolved, reading)) as source,
        progress("Reading", source.frames) as advance,
    ):
        result = quantify_source(source, classifier, compare, advance)
    parts = [_shares(result), *_comparison(result)] if compare else [_shares(result)]
    report(result, "\n\n".join(parts + _cautions(result)), as_json)


def _percent(share: float | None) -> str:
    """Two digits even of a rare class."""
    if share is None:
        return "-"
    return (
        f"{share:.1%}" if abs(share) >= 0.01 or not share else f"{share:.{2 if abs(share) >= 1e-3 else 3}%}"
    )


def _shares(result: dict[str, Any]) -> str:
    keys = ("share", "share_low", "share_high", "detection_limit")
    unknown: dict[str, Any] = {key: result.get(f"unknown_{key}") for key in ("count", *keys)}
    rows: list[list[object]] = [["", "count", "counted", "corrected", "95% from", "to", "detection limit"]]
    for name, each in [*result["classes"].items(), ("unknown", unknown)]:
        shares = (each["count"] / max(result["particles"], 1), *(each[key] for key in keys))
        rows.append([name, f"{each['count']:,}", *map(_percent, shares)])
    return (
        f"Model {result['model_id']} (training data: {result['model_origin']}) on {result['particles']:,} "
        f"particles (origin: {result['origin']}):\n{format_table(rows)}"
    )


def _comparison(result: dict[str, Any]) -> list[str]:
    rows: list[list[object]] = [
        ["", "counting's error: least", "expected", "greatest", "over threshold", "distribution fit"]
    ]
    refusals = {}
    for name, each in result["classes"].items():
        shares = (
            *each["counting_error"].values(),
            each["threshold"]["share"],
            each["distribution_fit_share"],
        )
        rows.append([name, *map(_percent, shares)])
        if refusal := each["threshold"]["refusal"]:
            refusals[name] = refusal
    if not refusals:
        return [format_table(rows)]
    first, *others = refusals
    more = f" Nor for {', '.join(others)}: --json gives each reason." if others else ""
    return [format_table(rows), f"No threshold for {first}: {refusals[first]}.{more}"]


def _cautions(result: dict[str, Any]) -> list[str]:
    from edge.contracts.intervals import WARNINGS

    cautions = {
        "No isolated particle was found, so nothing is known of the shares; check the trigger with "
        "`host detect`.": result["particles"] == result["coincident"],
        "The pulses fit no mixture of the known classes. The sample holds something else, or the instrument "
        "has changed: go by the limits, not the shares. Lower limits need a model trained on this water.": (
            result["misfit"]
        ),
        "This model has no correction, so the shares are those of its labels; `host quantise` fits one.": (
            not result["corrected"]
        ),
        "The intervals leave out variation between recordings for classes that were fitted on one: "
        f"{', '.join(result['optimistic_classes'])}.": result["optimistic_classes"],
    }
    warnings = [f"Warning: {WARNINGS[name]}." for name in result["warnings"]]
    return [text for text, applies in cautions.items() if applies] + warnings


def unknowns(
    node: NodeArgument,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="A new folder.")],
    cluster: Annotated[
        list[int] | None,
        typer.Option(metavar="N", min=1, help="Make FOLDER a class folder of this cluster. May be repeated."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Sort the unknown waveforms that a node kept into clusters: a page to look at, and class folders.

    Example: host unknowns buoy --out review

    Example: host unknowns buoy --cluster 2 --out cultures/wild-strain
    """
    from host.deploy.copies import node_folder
    from host.web.unknowns import PAGE, export_unknowns

    result = export_unknowns(node_folder(node), out, cluster or ())
    rows: list[list[object]] = [["cluster", "waveforms", "median height", "median width (s)"]]
    rows += [
        [each["cluster"], f"{each['waveforms']:,}", f"{each['height']:.3g}", f"{each['width_s']:.3g}"]
        for each in result["clusters"]
    ]
    done = f"Wrote the class folder {out}" if cluster else f"Wrote {out / PAGE} and a class folder for each"
    kept = f"Rejected by model {result['model_id']}; kept from {result['first_utc']} to {result['last_utc']}."
    report(result, f"{kept}\n{format_table(rows)}\n{done} (origin {', '.join(result['origins'])}).", as_json)
