"""The doctor's checks of an SPI ADC: its wiring before it is opened, and its timing afterwards."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from edge.acquire.bus import open_spi
from edge.acquire.chips import driver_for
from edge.acquire.gpio import open_lines
from edge.bench.checks import CheckResult, Status, result_from_message
from edge.bench.session import BenchSession
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument
from edge.contracts.wiring import AdcSettings

SEE_WIRING = "compare [adc] in node.toml and the wires with docs/hardware.md"
_LEAST_RATE_SHARE = 0.97
_MOST_LOST_SHARE = 0.01
_MOST_JITTER_PERIODS = 0.25
_MOST_DAMAGED_SHARE = 0.01
_FREE_A_CORE = (
    "stop other programs, give polling a core of its own with isolcpus and adc.cpu, set "
    "adc.realtime_priority, or lower sample_rate_hz"
)


def check_wiring(adc: AdcSettings, instrument: Instrument) -> Iterator[CheckResult]:
    """Open the bus and the lines apart, so that one visit finds what is wrong with both."""
    try:
        driver = driver_for(adc, instrument)
    except PolarpulseError as error:
        yield result_from_message("wiring", error, SEE_WIRING)
        return
    inputs = ", ".join(f"{name} on input {adc.inputs[name]}" for name in instrument.channels)
    yield CheckResult("wiring", "ok", f"{inputs}; {adc.range_v[0]:g} to {adc.range_v[1]:g} V")
    try:
        with ExitStack() as cleanup:
            open_spi(adc, driver.spi_mode, driver.plan.transfers, cleanup)
        yield CheckResult("spi", "ok", f"this user may open {adc.device}, and a frame fits spidev's bufsiz")
    except PolarpulseError as error:
        yield result_from_message("spi", error, SEE_WIRING)
    try:
        with ExitStack() as cleanup:
            roles = list(open_lines(adc.gpio, driver.outputs, driver.signals, cleanup))
        lines = ", ".join(f"{role} on line {getattr(adc.gpio, role)}" for role in roles)
        yield CheckResult("gpio", "ok", f"this user may claim {lines}" if roles else "no line is wired")
    except PolarpulseError as error:
        yield result_from_message("gpio", error, SEE_WIRING)


def describe_chip(adc: AdcSettings, instrument: Instrument) -> CheckResult:
    """What opening the ADC has shown. The chips that send no CRC have no registers either."""
    if driver_for(adc, instrument).plan.layout.crc:
        return CheckResult("chip", "ok", f"identifies itself as an {adc.chip} and keeps its settings")
    return CheckResult("chip", "ok", f"something answers as an {adc.chip} does; that chip has no ID to read")


def check_timing(session: BenchSession, health: Mapping[str, Any]) -> Iterator[CheckResult]:
    rate_hz, achieved_hz = session.instrument.sample_rate_hz, health["achieved_rate_hz"] or 0
    lost_share = 1 - session.live_s / session.elapsed_s
    found = (
        f"{achieved_hz:,.0f} of {rate_hz:,.0f} samples/s, a read in {health['read_us']:.1f} us; "
        f"{lost_share:.1%} lost, {session.frames_bridged / session.frames_read:.1%} bridged"
    )
    if "adc_rate" in session.notices:
        yield result_from_message("rate", session.notices["adc_rate"], _FREE_A_CORE, "warning")
    elif achieved_hz < _LEAST_RATE_SHARE * rate_hz or lost_share > _MOST_LOST_SHARE:
        yield CheckResult("rate", "warning", found, _FREE_A_CORE)
    else:
        yield CheckResult("rate", "ok", found)

    if (jitter_us := health["jitter_us"]) is not None:
        found = f"{jitter_us:.2f} us RMS; the longest wait was {health['longest_interval_us']:,.0f} us"
        if jitter_us > _MOST_JITTER_PERIODS * 1e6 / rate_hz:
            yield CheckResult("jitter", "warning", found, _FREE_A_CORE)
        else:
            yield CheckResult("jitter", "ok", found)

    for kind in ("adc_cpu", "adc_priority"):
        if kind in session.notices:
            yield result_from_message("scheduling", session.notices[kind], _FREE_A_CORE, "warning")
    yield _check_frames(session, health)


def _check_frames(session: BenchSession, health: Mapping[str, Any]) -> CheckResult:
    if "adc_fault" in session.notices:
        return result_from_message("frames", session.notices["adc_fault"], SEE_WIRING)
    if damaged := health["bad_frames"]:
        status: Status = "failed" if damaged > _MOST_DAMAGED_SHARE * session.frames_read else "warning"
        fix = "shorten the SPI wires, run a ground beside SCLK, or lower adc.spi_hz"
        return CheckResult(
            "frames", status, f"{damaged:,} were damaged, and {session.frames_read:,} good", fix
        )
    return CheckResult("frames", "ok", f"none of {session.frames_read:,} was seen to be damaged")
