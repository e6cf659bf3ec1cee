"""A sheet understood: its channels, rate and unit, and its samples as a stream or as cut pulses."""

from collections.abc import Iterator, Sequence

import numpy as np

from edge.acquire.effective_instrument import resolve_instrument
from edge.acquire.recording import check_gaps, in_own_counts
from edge.acquire.source import Block, Gap, Windows
from edge.contracts.instrument import Instrument, unit_factor
from host.readers.channels import choose_channels, shown_names, signal_names
from host.readers.clock import Clock, UnevenError
from host.readers.roles import assign_roles
from host.readers.scale import find_scale
from host.readers.sheet import Rate, Request, Rows, Sheet, listed
from host.readers.windows import equal_windows, numbered, require_short, windows_by_id


class ResolvedRecording:
    def __init__(self, sheet: Sheet, request: Request, instrument: Instrument | None) -> None:
        self.sheet, self.request = sheet, request
        self.roles = roles = assign_roles(sheet, request)
        headings = signal_names(sheet, roles.signals, request)
        self._order, self.matched = choose_channels(headings, request)
        names = shown_names(headings)
        self.names = [names[k] for k in self._order]
        self.unused = [name for k, name in enumerate(names) if k not in self._order]
        self._chosen = [roles.signals[k] for k in self._order]
        self.columns = [sheet.columns[k] for k in self._chosen]
        self.segmented = roles.ids is not None or sheet.windows is not None
        self.notes = list(sheet.notes)
        self.scale = find_scale(self.columns, request, instrument)
        self._unit_is_assumed = False
        self.rate = self._find_rate()
        if isinstance(sheet.windows, int):
            require_short(sheet.windows, "each pulse", request)
        check_gaps(request.path, request.stated, self.segmented, sheet.rows)

    def _find_rate(self) -> Rate | None:
        request, timed = self.request, self.roles.rate
        if request.stated.sample_rate_hz:
            return Rate(request.stated.sample_rate_hz, "stated", 0)
        if self.roles.uneven:
            self.notes.append(f"It has no sample rate: {self.roles.uneven}.")
            return None
        rates = [column.rate for column in self.columns if column.rate]
        if not all(_agree(rate, rates[0].hz) for rate in rates):
            found = listed(
                f"{n} at {c.rate.hz:g} Hz" for n, c in zip(self.names, self.columns, strict=True) if c.rate
            )
            raise request.refusal(
                f"its channels differ in rate: {found}; choose those of one rate, as with "
                f"{request.settle('--channels', self.names[0], columns=self.names[:1])}"
            )
        if not rates or not timed:
            self._unit_is_assumed = bool(timed) and self.roles.unit_is_assumed
            if self._unit_is_assumed:
                self.notes.append("Its times have no unit, and are taken for seconds.")
            return rates[0] if rates else timed
        if _agree(rates[0], timed.hz) or _agree(timed, rates[0].hz) or _in_other_unit(timed, rates[0].hz):
            return rates[0]
        raise request.refusal(
            f"{rates[0].source} says {rates[0].hz:.10g} Hz but {timed.source} says {timed.hz:.10g} Hz; give "
            f"the true rate, as with {self._settle_rate(timed.hz)}"
        )

    def _settle_rate(self, hz: float | str) -> str:
        hz = int(hz) if isinstance(hz, float) and hz.is_integer() else hz
        return self.request.settle("--rate", hz, sample_rate_hz=hz)

    def resolve(self, instrument: Instrument) -> Instrument:
        """The instrument as this file delivers it. A file that contradicts it is refused."""
        request, stated, rate, scale = self.request, self.request.stated, self.rate, self.scale
        own_hz = instrument.sample_rate_hz
        if self.roles.uneven and not rate:
            raise request.refusal(
                f"{self.roles.uneven}; if its rows are evenly spaced all the same, give "
                f"{self._settle_rate(own_hz)}"
            )
        is_settled = not rate or stated.sample_rate_hz or _agree(rate, own_hz)
        if rate and not is_settled and not (self._unit_is_assumed and _in_other_unit(rate, own_hz)):
            raise request.refusal(
                f"{rate.source} says {rate.hz:.10g} Hz but instrument '{instrument.name}' says {own_hz:.10g} "
                f"Hz; correct the instrument, or give the true rate, as with {self._settle_rate(rate.hz)}"
            )
        keys = {"unit": scale.unit, "units_per_count": scale.units_per_count, "channels": None}
        if stated.optics:
            keys["optics"] = stated.optics.model_copy(  # type: ignore[assignment]
                update={
                    key: tuple(value[k] for k in self._order)
                    for key, value in stated.optics
                    if isinstance(value, tuple) and len(value) == len(self.roles.signals)
                }
            )
        sidecar = in_own_counts(stated.model_copy(update=keys), instrument)
        if sidecar.unit not in (None, "count") and not stated.units_per_count:
            instrument = _with_clip_in(instrument, sidecar.unit or "", sidecar.units_per_count or 1)
        rails = {column.rails for column in self.columns}
        return resolve_instrument(
            instrument,
            sidecar,
            request.path,
            rails=rails.pop() if len(rails) == 1 and scale.factors is None else None,
        )

    def items(self) -> Iterator[Block | Gap | Windows]:
        windows, roles, gaps = self.sheet.windows, self.roles, self.request.stated.gaps
        if isinstance(windows, int):
            return equal_windows(self._read(None), windows)
        if windows is not None:
            return windows_by_id(numbered(self._read(None), windows), self.request)
        if roles.ids is not None:
            return windows_by_id(self._read(roles.ids), self.request)
        if gaps:
            return self._with_stated_gaps(gaps)
        if roles.time is not None:
            return self._with_timed_gaps(roles.time)
        return (rows.samples for rows in self._read(None))

    def _read(self, key: int | None) -> Iterator[Rows]:
        chunks, factors = self.sheet.read(self._chosen, key), self.scale.factors
        if factors is None:
            return chunks
        return (rows._replace(samples=rows.samples * factors) for rows in chunks)

    def _with_stated_gaps(self, gaps: Sequence[tuple[int, int]]) -> Iterator[Block | Gap]:
        waiting, done = list(reversed(gaps)), 0
        for rows in self._read(None):
            here = []
            while waiting and waiting[-1][0] <= done + len(rows.samples):
                position, lost = waiting.pop()
                here.append((position - done, lost))
            yield from _broken(rows.samples, here)
            done += len(rows.samples)
        check_gaps(self.request.path, self.request.stated, False, done)

    def _with_timed_gaps(self, time: int) -> Iterator[Block | Gap]:
        column, done = self.sheet.columns[time], 0
        clock = Clock(column.opening)
        for rows in self._read(time):
            assert rows.key is not None
            try:
                lost = clock.lost_before(rows.key)
            except UnevenError as error:
                if not self.request.stated.sample_rate_hz:
                    raise self.request.refusal(
                        f"{rows.place(error.row, done)}: column '{column.name or time + 1}' {error.cause}; "
                        "if the rows are evenly spaced all the same, give "
                        f"{self._settle_rate(self.rate.hz if self.rate else 'HZ')}"
                    ) from None
                lost = np.zeros(0, np.int64)
            yield from _broken(rows.samples, [(int(row), int(lost[row])) for row in np.flatnonzero(lost)])
            done += len(rows.samples)


def _broken(block: Block, gaps: list[tuple[int, int]]) -> Iterator[Block | Gap]:
    start = 0
    for row, lost in gaps:
        if row > start:
            yield block[start:row]
        yield Gap(lost)
        start = row
    if start < len(block):
        yield block[start:]


def _agree(rate: Rate, hz: float) -> bool:
    return abs(rate.hz - hz) < rate.tolerance * rate.hz


def _in_other_unit(rate: Rate, hz: float) -> bool:
    return any(_agree(rate, hz / per_second) for per_second in (1e3, 1e6, 1e9))


def _with_clip_in(instrument: Instrument, unit: str, units_per_count: float) -> Instrument:
    """The instrument's clipping levels are in its own counts, which a file in volts does not hold."""
    if instrument.clip_counts is None:
        return instrument
    factor = unit_factor(instrument.unit, unit)
    ratio = instrument.units_per_count * (factor or 0) / units_per_count
    clip = tuple(level * ratio for level in instrument.clip_counts) if factor else None
    return instrument.model_copy(
        update={"unit": unit, "units_per_count": units_per_count, "clip_counts": clip}
    )
