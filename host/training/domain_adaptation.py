"""`host train --like`: simulated recordings as a user's own instrument would have made them."""

import zlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import fields
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import signal

from edge.acquire.source import Item, Source
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import unit_factor
from host.readers.folder import DataFolder, Recording
from host.readers.recordings import open_lab_recording
from host.training.background import Background
from host.training.pulses import AlteredFolder, View
from host.training.traits import Sample, fit_response, survey

# Recordings of DATA, spread over its classes, that stand for all of it.
_SURVEYED = 16


def make_like(data: DataFolder, recording: Path) -> AlteredFolder:
    """DATA, labels kept, as the instrument that made `recording` would have given it.

    DATA keeps its own clock, so that its hum stays at the mains' frequency, where the front end cancels it.
    The lag and the noise are put on that clock, and the stretch goes into the encoded widths alone.
    """
    open_wanted = partial(open_lab_recording, recording, data.instrument)
    with closing(open_wanted()) as source:
        if source.segmented or data.segmented:
            raise PolarpulseError(
                f"{recording if source.segmented else data.path}: holds cut pulses, which show nothing "
                "of the background between them; --like needs continuous recordings"
            )
        origin = source.origin
    wanted, wanted_background = survey([open_wanted], data.instrument, recording)
    model, own_background = _survey_data(data, lag_s=0)
    stretch, lag_widths = fit_response(model, wanted, recording)
    lag_s = lag_widths * (data.instrument.trigger.pulse_width_s or 0)
    # The lag smooths DATA's own noise too, so what is missing is known only now.
    _, lagged_background = _survey_data(data, lag_s / stretch)
    loop_at = cache(wanted_background.stretched(1 / stretch).beyond(lagged_background).loop)

    def alter(source: Source, one: Recording) -> Source:
        # Each recording enters the loop at a place of its own, wherever DATA lies.
        start = zlib.crc32(f"{one.path.parent.name}/{one.path.name}".encode(errors="replace"))
        loop = loop_at(source.instrument.sample_rate_hz)
        return Noisier(Lagging(source, lag_s / stretch), loop, data.instrument.unit, start)

    estimates = {
        "recording": recording.name,
        "origin": origin,
        "pulses": len(wanted.outlines),
        "stretch": stretch,
        "lag_s": lag_s,
        "unit": data.instrument.unit,
        "background": wanted_background.deviations().tolist(),
        "data_background": own_background.deviations().tolist(),
    }
    kept = {field.name: getattr(data, field.name) for field in fields(DataFolder)}
    return AlteredFolder(**kept, alter=alter, stretch=stretch, estimates=estimates)


def _survey_data(data: DataFolder, lag_s: float) -> tuple[Sample, Background]:
    def open_lagging(one: Recording) -> Source:
        return Lagging(open_lab_recording(one.path, one.instrument), lag_s)

    chosen = np.unique(np.linspace(0, len(data.recordings) - 1, _SURVEYED).round().astype(int))
    return survey([partial(open_lagging, data.recordings[at]) for at in chosen], data.instrument, data.path)


class Lagging(View):
    """A stream through a one-pole low-pass filter."""

    def __init__(self, source: Source, lag_s: float) -> None:
        super().__init__(source, source.instrument)
        # The pole whose response has the lag's variance, which is right even for a lag under one sample.
        variance = (lag_s * source.instrument.sample_rate_hz) ** 2
        self._pole = np.float32(2 * variance / (2 * variance + 1 + (4 * variance + 1) ** 0.5))

    def items(self, wait_s: float) -> Iterator[Item | None]:
        taps, state = np.array([[1 - self._pole, 0], [1, -self._pole]], np.float32), None
        for item in self._source.items(wait_s):
            if isinstance(item, np.ndarray) and len(item):
                block = item.astype(np.float32)
                state = block[:1] * self._pole if state is None else state
                block, state = signal.lfilter(*taps, block, axis=0, zi=state)
                yield np.ascontiguousarray(block)
            else:
                yield item


class Noisier(View):
    """A stream laid on a loop of background, whose values are in `unit`."""

    def __init__(self, source: Source, loop: NDArray[np.float32], unit: str, start: int) -> None:
        own = source.instrument
        super().__init__(source, own)
        self._counts_per_unit = np.float32((unit_factor(unit, own.unit) or 1) / own.units_per_count)
        self._loop, self._start = loop, start

    def items(self, wait_s: float) -> Iterator[Item | None]:
        at = self._start
        for item in self._source.items(wait_s):
            if isinstance(item, np.ndarray):
                rows = np.arange(at, at + len(item)) % len(self._loop)
                at += len(item)
                yield item + self._counts_per_unit * self._loop.take(rows, axis=0)
            else:
                yield item
