"""What needs no device: checksums, default wiring, and settings that are refused before any is opened."""

import subprocess
import sys
from typing import get_args

import pytest

from edge.acquire.chips import DRIVERS, ad7606, ads131, default_wiring
from edge.acquire.effective_instrument import amend
from edge.acquire.spi import open_adc
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import load_instrument
from edge.contracts.wiring import AdcSettings, Chip
from tests.edge.acquire.delivery import rig


@pytest.mark.parametrize(
    ("crc", "data", "expected"),
    [
        (ad7606.DATA_CRC, "064E", "2137"),
        (ad7606.DATA_CRC, "ACCA 5CC5 A33A 5335", "6858"),
        (ad7606.DATA_CRC, "ACCA 5CC5 A33A 5335 CAAC C55C 3AA3 3553", "E0E2"),
        (ad7606.REGISTER_CRC, "6F00", "36"),
        (ad7606.REGISTER_CRC, "0311", "48"),
        (ads131.CRC, "050F00 000001 FFFFFF 7FFFFF 800000", "986F"),
        (ads131.CRC, "000000", "CC9C"),
    ],
)
def test_worked_crc_examples(crc, data, expected):
    assert crc.of(bytes.fromhex(data)) == bytes.fromhex(expected)


def test_default_rates_are_those_of_the_manual():
    rates = {chip: default_wiring(chip, load_instrument("seawater"))[1] for chip in get_args(Chip)}
    assert rates == dict(zip(DRIVERS, [25_000, 25_000, 25_000, 4000, 4000, 5000, 4000], strict=True))


@pytest.mark.parametrize(("chip", "rate_hz"), [("AD7606C", 1500), ("ads131m04", 2000)])
def test_a_slow_instrument_keeps_its_rate_or_gets_the_next(chip, rate_hz):
    assert default_wiring(chip, amend(rig(), "test", sample_rate_hz=1500))[1] == rate_hz


@pytest.mark.parametrize(
    ("chip", "instrument", "cause"),
    [
        ("ad7607", rig(), "use one of ad7606c, "),
        ("ad7606c", load_instrument("aerosol"), "9 channels but the ad7606c has 8 .* DAQ"),
        ("mcp3208", amend(rig(), "test", trigger={"pulse_width_s": 1e-4}), "4,000 samples/s, under 4"),
    ],
)
def test_an_instrument_that_polling_cannot_serve_is_refused(chip, instrument, cause):
    with pytest.raises(PolarpulseError, match=cause):
        default_wiring(chip, instrument)


@pytest.mark.parametrize(
    ("chip", "change", "cause"),
    [
        ("ad7606c", {"inputs": {"c0": 1, "x": 2}}, "adc.inputs names c0, x but"),
        ("ad7606c", {"inputs": {"c0": 0, "c1": 1}}, "adc.inputs must be distinct, and 1 to 8"),
        ("ads131m04", {"inputs": {"c0": 1, "c1": 1}}, "adc.inputs must be distinct, and 0 to 3"),
        ("ad7606b", {"range_v": (0, 5)}, r"adc.range_v must be one of \[-2.5, 2.5\], "),
        ("ads131m08", {"range_v": (-5, 5)}, r"adc.range_v must be one of \[-1.2, 1.2\], \[-0.6, 0.6\]"),
        ("mcp3008", {"range_v": (-1, 1)}, "adc.range_v must be .* VREF"),
        ("mcp3208", {"spi_hz": 5_000_000}, "adc.spi_hz is above the 2,000,000 Hz"),
        ("mcp3208", {"spi_hz": 5000}, "adc.spi_hz is below"),
        ("ad7606c", {"gpio": {}}, "adc.gpio.reset is missing"),
        ("ad7606c", {"gpio": {"reset": 4, "busy": 4}}, "shares line 4"),
        ("ad7606c", {"gpio": {"reset": 4, "drdy": 5}}, "adc.gpio.drdy is a line that the ad7606c does not"),
        ("ad7606c", {"cpu": 9999}, "adc.cpu is 9999"),
        ("ads131m04", {"clkin_hz": 2_000_000}, "sample_rate_hz to one of 122.07"),
        ("mcp3208", {}, "spidev9.9: No such file or directory; enable SPI"),
    ],
)
def test_wrong_settings_are_refused(tmp_path, chip, change, cause):
    settings, rate_hz = default_wiring(chip, rig(2))
    settings = AdcSettings(**settings.model_dump() | {"device": str(tmp_path / "spidev9.9")} | change)
    with pytest.raises(PolarpulseError, match=cause):
        open_adc(settings, amend(rig(2), "test", sample_rate_hz=rate_hz))


def test_a_file_that_is_not_a_device_is_refused(tmp_path):
    (tmp_path / "plain").touch()
    settings, rate_hz = default_wiring("mcp3208", rig())
    settings = settings.model_copy(update={"device": str(tmp_path / "plain")})
    with pytest.raises(PolarpulseError, match="is an spidev device"):
        open_adc(settings, amend(rig(), "test", sample_rate_hz=rate_hz))


def test_choosing_a_wiring_needs_nothing_from_linux():
    hidden = ["fcntl", "spidev", "gpiod", "cython_ext.ring", "cython_ext.spi_poll"]
    code = f"import sys; sys.modules.update(dict.fromkeys({hidden})); import edge.acquire.chips"
    subprocess.run([sys.executable, "-c", code], check=True)
