"""`host detect` and `host classify`: a recording in, a table out."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edge.cli.options import InstrumentOption
from edge.console import JsonFlag, note, progress, report
from host.cli.arrow import start_without_pandas
from host.cli.options import ModelArgument
from host.cli.reading import ArrayOption, ChannelsOption, LayoutOption, RateOption, UnitOption, reading_of

if TYPE_CHECKING:
    from edge.contracts.instrument import Instrument
    from edge.contracts.sidecar import Sidecar
    from edge.pulses.classifier import Classifier

RecordingArgument = Annotated[
    Path,
    typer.Argument(metavar="RECORDING", help="WAV, NumPy, raw, TDMS, LVM, MATLAB, HDF5, Parquet or text."),
]
TableOption = Annotated[Path, typer.Option("--out", metavar="TABLE", help="A .csv or .parquet file.")]


def detect(
    recording: RecordingArgument,
    instrument: InstrumentOption,
    out: TableOption,
    array: ArrayOption = None,
    channels: ChannelsOption = None,
    rate_hz: RateOption = None,
    layout: LayoutOption = None,
    unit: UnitOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Find and measure the pulses in a recording.

    Example: host detect harbour.wav --instrument seawater --out pulses.csv
    """
    from edge.contracts.instrument import load_instrument

    reading = reading_of(array, channels, rate_hz, layout, unit)
    _tabulate(recording, reading, load_instrument(instrument), None, out, as_json)


def classify(
    model: ModelArgument,
    recording: RecordingArgument,
    out: TableOption,
    instrument: Annotated[
        str | None, typer.Option(metavar="INSTRUMENT", help="Default: the one that the model was trained on.")
    ] = None,
    array: ArrayOption = None,
    channels: ChannelsOption = None,
    rate_hz: RateOption = None,
    layout: LayoutOption = None,
    unit: UnitOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write the rows that a node with this model would have recorded.

    Example: host classify algae.pulsemodel harbour.wav --out particles.csv
    """
    from host.training.models import load_classifier

    classifier, resolved = load_classifier(model, instrument)
    _tabulate(
        recording, reading_of(array, channels, rate_hz, layout, unit), resolved, classifier, out, as_json
    )


def _tabulate(
    recording: Path,
    reading: "Sidecar",
    instrument: "Instrument",
    classifier: "Classifier | None",
    out: Path,
    as_json: bool,
) -> None:
    from host.export.files import write_tables
    from host.export.particle_tables import recording_tables
    from host.readers.recordings import open_lab_recording

    start_without_pandas()
    with (
        closing(open_lab_recording(recording, instrument, reading)) as source,
        progress("Reading", source.frames) as advance,
    ):
        particles = write_tables(recording_tables(source, classifier, advance), out)
    if not particles and not source.segmented:
        note(
            "No pulse was found. If there should be some, check pulse_width_s and polarity under [trigger], "
            "and name in its `channels` only those whose pulses are clean and of one sign. `host inspect` "
            "shows how the file is read, and with --plot what is in it."
        )
    result = {"particles": particles, "origin": source.origin, "out": str(out)}
    report(result, f"Wrote {particles:,} particles to {out} (origin {source.origin}).", as_json)
