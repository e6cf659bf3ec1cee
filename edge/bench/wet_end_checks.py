"""The doctor's checks of the wet end: what was switched, and what the detectors read in the dark."""

from edge.bench.findings import Finding
from edge.contracts.instrument import Instrument, unit_factor
from edge.contracts.wet_end import WetEndSettings
from edge.pulses.levels import rails_in_units
from edge.runtime.cycle import DarkReading

# Offsets wander by more than the noise, so a shift counts only if it also takes this much of the range.
_SHIFT_OF_RANGE, _SHIFT_SIGMAS = 0.005, 20


def describe_wet_end(wet_end: WetEndSettings, instrument: Instrument) -> Finding:
    switched = [f"{role} on line {line}" for role, line in wet_end.outputs.items() if "_wave" not in role]
    done = [f"switched {', '.join(switched)}"] if switched else []
    if wet_end.plates:
        done.append(f"homed both plates and set them for incident = {instrument.optics.incident}")
    return Finding("wet end", "ok", "; ".join(done))


def check_dark(dark: DarkReading, instrument: Instrument) -> Finding:
    """Pulses are measured from the running baseline, so a shift spoils no height; it betrays a fault."""
    calibration, unit = instrument.calibration, instrument.unit
    if calibration and (factor := unit_factor(calibration.unit, unit)):
        former = {
            name: level * factor
            for arm in calibration.arms
            for name, level in zip(arm.channels, arm.dark, strict=True)
        }
        low, high = rails_in_units(instrument) or (0, 0)
        for name, level, noise in zip(instrument.channels, *dark, strict=True):
            if abs(level - former[name]) > max(_SHIFT_OF_RANGE * (high - low), _SHIFT_SIGMAS * noise):
                found = f"{name} reads {level:.3g} {unit} in the dark, and {former[name]:.3g} when calibrated"
                fix = "look for daylight, a laser that stays on or a changed amplifier, then calibrate again"
                return Finding("dark", "warning", found, fix)
    levels = ", ".join(
        f"{name} {level:.3g}" for name, level in zip(instrument.channels, dark.level, strict=True)
    )
    return Finding("dark", "ok", f"{levels} {unit} with the laser off")
