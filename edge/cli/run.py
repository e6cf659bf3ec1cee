"""`edge run`."""

from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from edge.cli.options import NodeArgument, SecondsOption, SourceOption
from edge.console import JsonFlag, note, report


def run(
    node: NodeArgument,
    source: SourceOption = None,
    seconds: SecondsOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Acquire, trigger, classify and record, until the source ends or SIGTERM or Ctrl-C arrives.

    Example: edge run buoy --source harbour.wav
    """
    from edge.acquire.signals import stopping_on_signals
    from edge.contracts.settings import read_settings, require_own_node
    from edge.contracts.sidecar import read_sidecar
    from edge.runtime.daemon import NodeDaemon
    from edge.runtime.folder import locked
    from edge.runtime.run import AcquisitionRun
    from edge.runtime.sources import open_source
    from edge.updates.switch import settle

    require_own_node(node)
    if source is None or source == "-":
        with locked(node):
            service = NodeDaemon(node, source)
            with stopping_on_signals(service.stop):
                summary = service.run(seconds)
    else:
        settle(node)
        settings = read_settings(node)
        with locked(node), closing(open_source(node, settings, source)) as recording:
            replay = AcquisitionRun(node, settings, recording)
            with stopping_on_signals(replay.stop):
                summary = replay.run(seconds, read_sidecar(Path(source)).start_utc)
    if summary.unknown > summary.particles / 2:
        note(
            "most particles are unknown to the model; unless this is natural water, check that the signal "
            "has the units it was trained on"
        )
    name = f"Run {summary.run}" if summary.run else "No run"
    report(
        asdict(summary),
        f"{name}: {summary.particles:,} particles in {summary.samples_read:,} samples, "
        f"{summary.samples_lost:,} lost; {summary.ending}.",
        as_json,
    )
