"""Whether a node could run under its settings, as far as can be known without opening a device."""

from pathlib import Path

from edge.acquire.wave_plates import plate_angles_deg
from edge.acquire.wet_end import require_own_lines
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument
from edge.contracts.settings import INSTRUMENT_FILE, SETTINGS_FILE, NodeSettings
from edge.updates.switch import MAX_LINKS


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
    if settings.adc or piped:
        FrontEnd(instrument, "the DAQ" if piped else "the ADC", False, lambda _: None)
    if wet_end := settings.wet_end:
        require_own_lines(wet_end, settings.adc.gpio if settings.adc else None)
        if wet_end.plates:
            plate_angles_deg(instrument.optics.incident, wet_end.polariser_deg)
    require_flow_for_alerts(settings, instrument)


def require_flow_for_alerts(settings: NodeSettings, instrument: Instrument, node: Path = Path()) -> None:
    for alert in settings.alerts:
        if alert.above_per_ml is not None and instrument.flow is None:
            raise PolarpulseError(
                f"{node / SETTINGS_FILE}: the alert '{alert.name}' needs a concentration, but no "
                f"flow is known; add [flow] to {INSTRUMENT_FILE}, or use above_per_s"
            )
