"""The instrument as one source delivers it: what the source knows, laid over the instrument file."""

from pathlib import Path

from edge.acquire.samples import Rails
from edge.contracts.documents import validate
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument
from edge.contracts.optics import Optics, contradict
from edge.contracts.sidecar import Sidecar, sidecar_path


def amend(instrument: Instrument, source: object, **changes: object) -> Instrument:
    """The instrument with these values, checked again: a pulse may be too short at another rate."""
    return validate(Instrument, instrument.model_dump(exclude_unset=True) | changes, source)


def resolve_instrument(
    instrument: Instrument,
    sidecar: Sidecar,
    recording: Path,
    *,
    rails: Rails | None = None,
    header_rate_hz: float | None = None,
) -> Instrument:
    """Take rate, units, clipping and calibration from the sidecar; refuse what contradicts the instrument."""
    _check_optics(instrument, sidecar, recording)
    rate_hz = sidecar.sample_rate_hz or instrument.sample_rate_hz
    # A WAV header holds whole hertz.
    if sidecar.sample_rate_hz is None and header_rate_hz is not None and abs(header_rate_hz - rate_hz) >= 1:
        raise PolarpulseError(
            f"{recording}: its header says {header_rate_hz:.0f} Hz but instrument '{instrument.name}' says "
            f"{rate_hz:.10g} Hz; correct the instrument, or give the true rate in "
            f'{sidecar_path(recording).name} as {{"sample_rate_hz": {header_rate_hz:.0f}}}'
        )
    own_scale = (instrument.unit, instrument.units_per_count)
    scale = own_scale if sidecar.unit is None else (sidecar.unit, sidecar.units_per_count or 1.0)
    # The instrument's clipping levels are in its own counts, and say nothing about another scale.
    own_clip = instrument.clip_counts if scale == own_scale or instrument.unit == "count" else None
    return amend(
        instrument,
        recording,
        sample_rate_hz=rate_hz,
        unit=scale[0],
        units_per_count=scale[1],
        clip_counts=sidecar.clip_counts or own_clip or rails,
        calibration=sidecar.calibration or instrument.calibration,
    )


def channel_order(instrument: Instrument, names: tuple[str, ...] | None, source: object) -> list[int]:
    """For each of the instrument's channels, its column among `names`. Unnamed columns are in order."""
    if names is None:
        return list(range(len(instrument.channels)))
    if sorted(names) != sorted(instrument.channels):
        raise PolarpulseError(
            f"{source}: its channels are {', '.join(names)} but instrument '{instrument.name}' has "
            f"{', '.join(instrument.channels)}; use the instrument that made this recording"
        )
    return [names.index(name) for name in instrument.channels]


def _check_optics(instrument: Instrument, sidecar: Sidecar, recording: Path) -> None:
    source = sidecar_path(recording)
    order = channel_order(instrument, sidecar.channels, source)
    for key in Optics.model_fields if sidecar.optics else ():
        recorded, expected = getattr(sidecar.optics, key), getattr(instrument.optics, key)
        if isinstance(recorded, tuple):
            if len(recorded) != len(order):
                raise PolarpulseError(
                    f"{source}: optics.{key} has {len(recorded)} entries for {len(order)} channels"
                )
            recorded = tuple(recorded[column] for column in order)
        if contradict(key, recorded, expected):
            raise PolarpulseError(
                f"{source}: optics.{key} is {recorded} but instrument '{instrument.name}' has {expected}; "
                "use the instrument that made this recording"
            )
