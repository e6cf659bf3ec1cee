"""Whether a node could run under its settings, as far as can be known without opening a device."""

from pathlib import Path

from edge.acquire.gpio import HEADER_LABELS
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument
from edge.contracts.settings import INSTRUMENT_FILE, SETTINGS_FILE, NodeSettings
from edge.updates.switch import MAX_LINKS
from edge.wet_end.lines import require_own_lines
from edge.wet_end.wave_plates import plate_angles_deg

_SPI_LINES = (7, 8, 9, 10, 11)


def require_workable(settings: NodeSettings, instrument: Instrument, *, piped: bool = False) -> None:
    """`piped` says that samples will come from a DAQ, of which the settings know nothing."""
    from edge.acquire.chips import driver_for
    from edge.pulses.front_end import FrontEnd

    if len(settings.links) > MAX_LINKS:
        raise PolarpulseError(
            f"{SETTINGS_FILE}: has {len(settings.links):,} links, and the limit is {MAX_LINKS}"
        )
    if settings.adc:
        driver_for(settings.adc, instrument)
        if settings.adc.device.startswith("/dev/spidev0."):
            require_spi_lines_free(settings)
    if settings.adc or piped:
        FrontEnd(instrument, "the DAQ" if piped else "the ADC", False, lambda _: None)
    if wet_end := settings.wet_end:
        require_own_lines(wet_end, settings.adc.gpio if settings.adc else None)
        if wet_end.plates:
            plate_angles_deg(instrument.optics.incident, wet_end.polariser_deg)
    require_flow_for_alerts(settings, instrument)


def require_spi_lines_free(settings: NodeSettings) -> None:
    """Of a Pi's first bus. The offsets of another GPIO chip mean other pins."""
    wired: dict[str, int | None] = {}
    if (wet_end := settings.wet_end) and wet_end.chip_label in (None, *HEADER_LABELS):
        wired |= wet_end.outputs | wet_end.inputs
    if settings.adc and settings.adc.gpio.chip_label in (None, *HEADER_LABELS):
        wired |= settings.adc.gpio.model_dump(include={"reset", "convst", "busy", "drdy"})
    for role, line in wired.items():
        if line in _SPI_LINES:
            raise PolarpulseError(f"{SETTINGS_FILE}: GPIO {line} is {role}, but SPI needs it; move {role}")


def require_flow_for_alerts(settings: NodeSettings, instrument: Instrument, node: Path = Path()) -> None:
    for alert in settings.alerts:
        if alert.above_per_ml is not None and instrument.flow is None:
            raise PolarpulseError(
                f"{node / SETTINGS_FILE}: the alert '{alert.name}' needs a concentration, but no "
                f"flow is known; add [flow] to {INSTRUMENT_FILE}, or use above_per_s"
            )
