"""`host inspect` on a recording: what was understood of it."""

from pathlib import Path
from typing import Any

import numpy as np

from edge.acquire.source import Gap, Windows
from edge.contracts.instrument import Instrument
from edge.contracts.sidecar import Sidecar
from host.readers.recordings import understand
from host.readers.scale import looks_like_volts, unit_of
from host.readers.understanding import ResolvedRecording


def describe_lab_recording(
    path: Path, instrument: Instrument | None = None, reading: Sidecar | None = None
) -> dict[str, Any]:
    """`samples` is the length of the file or, of cut pulses, of the longest."""
    with understand(Path(path), instrument, reading) as understood:
        sheet, rate, scale, time = understood.sheet, understood.rate, understood.scale, understood.roles.time
        rate_hz = (instrument and understood.resolve(instrument).sample_rate_hz) or (rate and rate.hz)
        samples, windows, lost = _lengths(understood)
        notes = list(understood.notes)
        if scale.unit is None and looks_like_volts(understood.columns):
            notes.append("It holds small fractions and no unit. If they are volts, give --unit V.")
        return {
            "kind": "recording",
            "format": sheet.format,
            "array": sheet.array,
            "axes": sheet.axes and list(sheet.axes),
            "channels": understood.names,
            "matched": understood.matched,
            "instrument_channels": instrument and list(instrument.channels),
            "unused_channels": understood.unused,
            "samples": samples,
            "windows": windows,
            "samples_lost": lost,
            "sample_rate_hz": rate_hz,
            "rate_source": rate and rate.source,
            "time_column": None if time is None else sheet.columns[time].name or str(time + 1),
            "duration_s": samples / rate_hz if rate_hz else None,
            "sample_type": sheet.sample_type,
            "unit": scale.unit,
            "units_per_count": scale.units_per_count,
            "channel_units": [unit_of(column) for column in understood.columns],
            "origin": understood.request.stated.origin,
            "notes": notes,
        }


def _lengths(understood: ResolvedRecording) -> tuple[int, int | None, int]:
    """Samples, cut windows and lost samples. The file is read only if its header cannot tell."""
    sheet, gaps = understood.sheet, understood.request.stated.gaps
    if sheet.rows is not None and isinstance(sheet.windows, int):
        return sheet.windows, sheet.rows // sheet.windows, 0
    if sheet.rows is not None and not understood.segmented and understood.roles.time is None:
        return sheet.rows, None, sum(frames for _, frames in gaps)
    samples = windows = lost = 0
    for item in understood.items():
        if isinstance(item, Windows):
            samples = max(samples, int(np.diff(item.offsets).max()))
            windows += len(item.offsets) - 1
        elif isinstance(item, Gap):
            lost += item.frames
        else:
            samples += len(item)
    return samples, windows if understood.segmented else None, lost
