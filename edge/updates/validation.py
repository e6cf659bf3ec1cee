"""Whether a node could run under its settings and model, as far as is known without opening a device."""

import difflib
from collections.abc import Iterable, Sequence
from pathlib import Path

from edge.acquire.gpio import HEADER_LABELS
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument
from edge.contracts.particles import RESERVED_LABELS, UNKNOWN
from edge.contracts.settings import INSTRUMENT_FILE, RISING, SETTINGS_FILE, TOTAL, Alert, NodeSettings
from edge.updates.configuration_store import MAX_LINKS
from edge.wet_end.lines import require_own_lines
from edge.wet_end.wave_plates import plate_angles_deg

# Of a Pi's first bus.
_SPI_LINES = (7, 8, 9, 10, 11)
_ALWAYS_WATCHABLE = (TOTAL, RESERVED_LABELS[UNKNOWN], RISING)


def validate_settings(settings: NodeSettings, instrument: Instrument, *, piped: bool = False) -> None:
    """`piped` says that samples will come from a pipe, of which the settings know nothing."""
    from edge.acquire.chips import driver_for
    from edge.pulses.scan import InMemory, scan

    if len(settings.links) > MAX_LINKS:
        raise PolarpulseError(
            f"{SETTINGS_FILE}: has {len(settings.links):,} links, and the limit is {MAX_LINKS}"
        )
    if settings.adc:
        driver_for(settings.adc, instrument)
        if settings.adc.device.startswith("/dev/spidev0."):
            require_spi_lines_free(settings)
    if settings.daq:
        settings.daq.inputs_for(instrument.channels)
    if settings.converter or piped:
        scan(InMemory(instrument, "the ADC" if settings.adc else "the DAQ"))
    if wet_end := settings.wet_end:
        require_own_lines(wet_end, settings.adc.gpio if settings.adc else None)
        if wet_end.plates:
            plate_angles_deg(instrument.optics.incident, wet_end.polariser_deg)
    require_flow_for_alerts(settings, instrument)


def header_lines(settings: NodeSettings) -> dict[str, int | None]:
    """The wired lines of the board's own header, by role. Another GPIO chip's offsets mean other pins."""
    wired: dict[str, int | None] = {}
    if (wet_end := settings.wet_end) and wet_end.chip_label in (None, *HEADER_LABELS):
        wired |= wet_end.outputs | wet_end.inputs
    if settings.adc and settings.adc.gpio.chip_label in (None, *HEADER_LABELS):
        wired |= settings.adc.gpio.model_dump(include={"reset", "convst", "busy", "drdy"})
    return wired


def require_spi_lines_free(settings: NodeSettings) -> None:
    for role, line in header_lines(settings).items():
        if line in _SPI_LINES:
            raise PolarpulseError(f"{SETTINGS_FILE}: GPIO {line} is {role}, but SPI needs it; move {role}")


def require_flow_for_alerts(settings: NodeSettings, instrument: Instrument, node: Path = Path()) -> None:
    for alert in settings.alerts:
        if not alert.is_rate and instrument.flow is None:
            raise PolarpulseError(
                f"{node / SETTINGS_FILE}: the alert '{alert.name}' needs a concentration, but no "
                f"flow is known; add [flow] to {INSTRUMENT_FILE}, or use above_per_s"
            )


def missing_classes(alerts: Iterable[Alert], classes: Sequence[str]) -> list[str]:
    watched = dict.fromkeys(alert.watch for alert in alerts)
    return [name for name in watched if name not in (*classes, *_ALWAYS_WATCHABLE)]


def describe_missing(name: str, classes: Sequence[str]) -> str:
    close = _near_match(name, (*classes, *_ALWAYS_WATCHABLE))
    hint = f"did you mean '{close}'?" if close else f"it has {', '.join(classes)}"
    return f"has no class '{name}', which an alert watches ({hint})"


def require_watched_classes(
    alerts: Iterable[Alert], classes: Sequence[str] | None, excused: Iterable[str] = ()
) -> None:
    """With no model, whose `classes` are None, only a typo in what needs no class can be detected."""
    for name in missing_classes(alerts, (*(classes or ()), *excused)):
        if classes is not None:
            raise PolarpulseError(
                f"the model {describe_missing(name, classes)}; correct or remove the alert, or deploy a "
                "model that has the class"
            )
        if close := _near_match(name, _ALWAYS_WATCHABLE, cutoff=0.8):
            raise PolarpulseError(f"an alert watches '{name}', which no model gives; did you mean '{close}'?")


def _near_match(name: str, names: Sequence[str], cutoff: float = 0.6) -> str | None:
    by_lower_case = {each.lower(): each for each in names}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[close[0]] if close else None
