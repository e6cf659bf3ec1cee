"""`edge record`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from edge.cli.options import NodeArgument, SecondsOption, SourceOption
from edge.console import JsonFlag, note, report


def record(
    node: NodeArgument,
    out: Annotated[Path, typer.Option(metavar="DATA", help="The training folder. It is made if need be.")],
    label: Annotated[
        str, typer.Option(metavar="CLASS", help="What is in the sample, or 'blank' for filtered medium.")
    ],
    seconds: SecondsOption = None,
    source: SourceOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Add a raw recording of one class to a folder that `host train` takes. Ctrl-C ends it and keeps it.

    Example: edge record buoy --out data --label dunaliella --seconds 60
    """
    from edge.bench import record as recording
    from edge.bench.session import Watch, opened_stream
    from edge.bench.signal_checks import check_signal
    from edge.contracts.settings import read_settings

    settings, folder = read_settings(node), recording.class_folder(out, label)
    with opened_stream(node, settings, source) as (opened, _dark):
        watch = Watch(opened, span_s=1.0)
        with watch.stopping_on_signals():
            done = recording.record(watch, folder, seconds)
    # The sample is still at hand, so this is the time to hear that the recording is poor.
    for finding in check_signal(watch, watch.meter.take()):
        if finding.fix:
            note(f"{finding.found}; {finding.fix}")
    particles = "" if done.particles is None else f"{done.particles:,} particles in "
    report(
        asdict(done),
        f"Wrote {done.path} (origin {done.origin}): {particles}{done.samples_read:,} samples, "
        f"{done.samples_lost:,} lost in {done.gaps:,} gaps; {done.ending}.",
        as_json,
    )
