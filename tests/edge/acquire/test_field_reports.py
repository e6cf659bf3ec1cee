"""What broke for other people who read ADCs on a Pi. Each test names its report."""

import errno
import os
import platform
import subprocess
import sys
import warnings
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from unittest.mock import Mock

import gpiod
import pytest

from cython_ext.resample import Resampler
from cython_ext.ring import Ring
from cython_ext.spi_poll import Poller
from edge.acquire import gpio
from edge.acquire.chips import default_wiring, driver_for
from edge.acquire.source import Gap
from edge.contracts.errors import PolarpulseError
from edge.contracts.wiring import GpioSettings
from tests.edge.acquire.delivery import rig
from tests.edge.acquire.tone_board import acquire, assert_true_to_the_light, make_node
from tests.support.programs import need, needs

# Stands in for RPi.GPIO and Jetson.GPIO, neither of which imports off a board.
RPI_GPIO = """
import gpiod, sys, types
from gpiod.line import Direction, Value
held = {}
def setup(pin, direction, initial=0):
    config = gpiod.LineSettings(direction=direction, output_value=Value(initial))
    held[pin] = gpiod.request_lines("/dev/gpiochip0", {pin: config})
sys.modules["RPi.GPIO"] = types.SimpleNamespace(
    BCM=11, IN=Direction.INPUT, OUT=Direction.OUTPUT, setwarnings=bool, setmode=int, setup=setup,
    input=lambda pin: held[pin].get_value(pin).value,
    output=lambda pin, level: held[pin].set_value(pin, Value(level)),
    cleanup=lambda pin: held.pop(pin).release(),
)
"""
# As on a Jetson, where gpiod sees no chip with BCM numbers.
NO_HEADER_CHIP = "import edge.acquire.gpio; edge.acquire.gpio.HEADER_LABELS = ()"
NEEDS_LGPIO = pytest.mark.skipif(not find_spec("lgpio"), reason="rpi-lgpio is not installed")


def hiding(*modules):
    return f"import sys; sys.modules.update(dict.fromkeys({modules}))"


def test_a_bus_slowed_by_a_tenth_keeps_time_and_warns(tmp_path):
    """raspberrypi/linux#6854: a kernel update cut the rate and added jitter."""
    # A read takes 1.13 ms of a 1.18 ms period, so the slowed bus cannot keep up.
    node = make_node(tmp_path, "ad7606c", spi_hz=100_000, rate_hz=850, instrument=rig(width_s=0.02))
    capture = acquire(node, then=["slow-bus=1.1@0.02"], seconds=1.2)
    assert_true_to_the_light(capture)
    assert "of 850 samples/s" in capture.notices("adc_slow")
    assert capture.health["achieved_rate_hz"] < 0.97 * 850
    assert capture.health["jitter_us"] > 10
    assert capture.health["kernel"] == platform.release()


def test_a_reader_too_slow_for_the_chip_accounts_for_every_conversion(tmp_path):
    """waveshareteam/High-Pricision_AD_HAT#15: a fifth of the samples arrived, with no error."""
    capture = acquire(make_node(tmp_path, "ads131m04"), then=["slow-bus=30@0.02+0.1"])
    assert_true_to_the_light(capture)
    assert capture.lost > 0.05 * 4000
    # The chip also converted during set-up, before frame 0.
    chip_frames = (capture.counters["last_read_ns"] - capture.time_ns(0)) / 1e9 * 4000
    assert capture.frame_numbers()[-1] == pytest.approx(chip_frames, abs=3)


@pytest.mark.parametrize(("chip", "rate_hz"), [("ad7606c", 100_000), ("ads131m04", 32_000)])
def test_a_rate_beyond_the_route_is_stepped_down(tmp_path, chip, rate_hz):
    """The same report. The bits would fit on the bus; the calls do not."""
    capture = acquire(make_node(tmp_path, chip, rate_hz=rate_hz, spi_hz=20_000_000), seconds=0.1)
    assert_true_to_the_light(capture)
    capture.assert_unbroken()
    assert f"from {rate_hz:,} to {capture.instrument.sample_rate_hz:,.0f} " in capture.notices("adc_rate")
    assert capture.health["stepped_down_from_hz"] == rate_hz


@pytest.mark.parametrize(("bus", "read_us", "rate_hz"), [("pi5", 41, 16_000), ("jetson", 335, 2000)])
def test_the_default_rate_gives_way_on_a_costlier_bus(tmp_path, bus, read_us, rate_hz):
    """raspberrypi/linux#6649 and Rubberazer/JETGPIO#33."""
    capture = acquire(make_node(tmp_path, "ad7606c"), bus=bus, seconds=0.1)
    assert_true_to_the_light(capture)
    capture.assert_unbroken()
    assert capture.health["read_us"] == pytest.approx(read_us, abs=1)
    assert capture.instrument.sample_rate_hz == rate_hz


def test_no_message_nears_512_transfers():
    """raspberrypi/linux#714: 512 transfers sent nothing and reported success."""
    plan = driver_for(default_wiring("ad7606c", rig())[0], rig()).plan
    with pytest.raises(ValueError, match="at most 16 transfers"):
        Poller(replace(plan, transfers=(b"",) * 511 + plan.transfers), Resampler(Ring(1, 16), 1, 1), 1000, -1)


@needs("cc")
def test_a_message_that_reports_success_but_moves_nothing_is_a_fault(tmp_path):
    """The same report, from a kernel that answers every call with 0."""
    compiler = need("cc")
    source, library = tmp_path / "mute.c", tmp_path / "mute.so"
    source.write_text("int ioctl(int fd, unsigned long request, ...) { return 0; }")
    subprocess.run([compiler, "-shared", "-fPIC", "-o", library, source], check=True)
    node = make_node(tmp_path, "mcp3208")
    setup = "bus.Bus.fileno = lambda _: -1; bus.Bus.transfer = lambda *_: b''; spi.open_spi = lambda *_: None"
    acquire(node, environment={"LD_PRELOAD": str(library)}, setup=setup).assert_refused(
        "only part of a frame"
    )


@pytest.mark.parametrize("bufsiz", [4096, 65_536])
def test_the_longest_message_fits_the_kernels_buffer(tmp_path, bufsiz):
    """rust-embedded/rust-spidev#12: 'Message too long' on first contact."""
    capture = acquire(
        make_node(tmp_path, "mcp3008", instrument=rig(8)), channels=8, bufsiz=bufsiz, seconds=0.1
    )
    assert capture.read > 0
    assert (capture.error, capture.counters["messages_refused"]) == (None, 0)


@pytest.mark.parametrize("setup", ["", "bus._BUFSIZ = node / 'absent'"])
def test_a_buffer_that_is_too_small_is_named(tmp_path, setup):
    """The same report, with and without sysfs to ask."""
    acquire(make_node(tmp_path, "mcp3008"), bufsiz=256, setup=setup).assert_refused("set spidev.bufsiz=")


def test_default_rates_allow_for_the_kernels_pause_between_transfers(tmp_path):
    """nagimov/mcp3008hwspi#1: a published rate needed a patched kernel."""
    capture = acquire(make_node(tmp_path, "mcp3008"), seconds=0.1, gpio_label="pinctrl-bcm2711")
    clocking_us, pauses_us = 4 * 32 / 1.35, 3 * 10
    assert clocking_us + pauses_us < capture.health["read_us"]
    assert capture.error is None


def test_halving_the_clock_in_mid_run_leaves_times_right(tmp_path):
    """raspberrypi/linux#3381: SCLK followed the core clock."""
    capture = acquire(
        make_node(tmp_path, "ad7606c", spi_hz=2_000_000, rate_hz=12_500), then=["slow-sclk=2@0.05"]
    )
    assert_true_to_the_light(capture)
    assert capture.health["read_us"] > 112
    assert capture.health["reinitialisations"] == 0


def test_a_timeout_gives_a_gap_and_a_bounded_retry(tmp_path):
    """raspberrypi/linux#6020 and #5696: transfers timed out on a Pi 5."""
    capture = acquire(make_node(tmp_path, "ad7606c"), then=["timeout@0.02"], seconds=30)
    assert_true_to_the_light(capture)
    assert "gave up after 6 re-initialisations: a transfer failed (Connection timed out)" in capture.error
    assert capture.notices("adc_fault").count("re-initialising") == 1
    assert capture.counters["timeouts"] == capture.counters["resets"] == 1 + 6
    assert sum(gap.frames for gap in capture.of(Gap)[-7:]) > 1.4 * 25_000


@pytest.mark.parametrize(("fault", "identity"), [("miso-low", "0x00"), ("miso-high", "0xFF")])
def test_a_blank_identity_is_refused(tmp_path, fault, identity):
    """EngineerZone 575145: a real AD7606C-16 gave ID 0x22, which test_drivers.py covers."""
    acquire(make_node(tmp_path, "ad7606c"), faults=[fault]).assert_refused(f"ID reads {identity}, not 0x2x")


@pytest.mark.parametrize(("chip", "pin"), [("ad7606c", "busy"), ("ads131m04", "drdy")])
def test_a_stuck_pin_causes_resets_and_then_a_named_fault(tmp_path, chip, pin):
    """EngineerZone 601211: BUSY stayed high on a new batch of boards."""
    setup = "spi._RETRY_DELAYS_S = (0, 0)"
    capture = acquire(make_node(tmp_path, chip), then=[f"stuck-{pin}@0.15"], seconds=30, setup=setup)
    # Three repeats of the last result pass before they are known to be repeats.
    assert_true_to_the_light(capture, stale_frames=3 if pin == "busy" else 0)
    assert f"{pin.upper()} stays high after a reset" in capture.error
    assert capture.counters["resets"] >= 3


@pytest.mark.parametrize("chip", ["ad7606c", "ads131m04"])
@pytest.mark.parametrize("library", [pytest.param("rpi-lgpio", marks=NEEDS_LGPIO), "stand-in"])
def test_where_gpiod_cannot_serve_the_rpi_api_does(tmp_path, chip, library):
    """raspberrypi/linux#6037: a GPIO library broke with a kernel update."""
    setup = (RPI_GPIO if library == "stand-in" else "") + NO_HEADER_CHIP
    capture = acquire(make_node(tmp_path, chip), setup=setup, seconds=0.15)
    assert_true_to_the_light(capture)
    assert (capture.error, capture.counters["resets"] > 0) == (None, True)


@pytest.mark.parametrize(
    ("lines", "setup", "cause"),
    [
        ({}, hiding("gpiod", "RPi"), "gpiod 2 is not installed; install .* RPi.GPIO API fails .* rpi-lgpio"),
        ({}, hiding("spidev"), "needs Linux and spidev; install"),
        ({"convst": 22}, RPI_GPIO + NO_HEADER_CHIP, "adc.gpio.convst needs gpiod"),
        ({"library": "rpi"}, RPI_GPIO + "held = None", "RPi.GPIO API fails"),
        (
            {"library": "gpiod"},
            RPI_GPIO + "setup(27, Direction.INPUT)",
            "holds it",
        ),
    ],
    ids=["no GPIO library", "no spidev", "CONVST", "set-up raises", "line in use"],
)
def test_a_library_that_cannot_serve_names_the_fix(tmp_path, lines, setup, cause):
    """The same report."""
    acquire(make_node(tmp_path, "ad7606c", gpio=lines), setup=setup).assert_refused(cause)


@pytest.mark.parametrize("number", [0, 4, 15])
def test_the_gpio_chip_is_found_by_label(tmp_path, number):
    """gpiozero/gpiozero#1166 and adafruit/Adafruit_Blinka#1119: the Pi 5's chip was renumbered twice."""
    # google-ai-edge/LiteRT#4667: nor may acquisition depend on an inference runtime.
    setup = hiding("ai_edge_litert", "tflite_runtime", "tensorflow")
    capture = acquire(make_node(tmp_path, "ad7606c"), gpiochip=number, setup=setup, seconds=0.05)
    assert_true_to_the_light(capture)


def test_lines_are_never_claimed_on_a_chip_with_another_label(tmp_path):
    node = make_node(tmp_path, "ad7606c", gpio={"chip_label": "tegra234-gpio"})
    capture = acquire(node, gpio_label="pinctrl-rp1", setup=RPI_GPIO)
    capture.assert_refused(r"no chip labelled tegra234-gpio \(found: pinctrl-rp1, ")


@pytest.mark.parametrize(
    ("number", "cause"), [(errno.EACCES, "'gpio' group"), (errno.ENODEV, "No such device")]
)
def test_a_gpio_chip_that_cannot_be_opened_is_named(tmp_path, monkeypatch, number, cause):
    def refuse(_path):
        raise OSError(number, os.strerror(number))

    (tmp_path / "gpiochip0").touch()
    monkeypatch.setattr(gpio, "_DEVICES", tmp_path)
    monkeypatch.setattr(gpiod, "Chip", refuse)
    with pytest.raises(PolarpulseError, match=f"gpiochip0.*{cause}"):
        gpio.open_lines(GpioSettings(library="gpiod", reset=17), {"reset": False}, (), ExitStack())


@pytest.mark.parametrize(
    "warning",
    [
        'User requested output for channel "17", but it is set to input in pinmux',
        "Could not open /dev/mem for pinmux check",
    ],
)
def test_a_jetson_pin_that_is_known_not_to_drive_is_refused(monkeypatch, warning):
    """NVIDIA/jetson-gpio#114: on JetPack 6, outputs did nothing and gave no error."""
    library = Mock()
    library.setup = lambda *_, **__: (
        library.setwarnings.call_args[0][0] and warnings.warn(warning, stacklevel=1)
    )
    monkeypatch.setitem(sys.modules, "RPi.GPIO", library)
    with pytest.raises(PolarpulseError, match="device tree overlay") if "17" in warning else nullcontext():
        assert list(
            gpio.open_lines(GpioSettings(library="rpi", reset=17), {"reset": False}, (), ExitStack())
        ) == ["reset"]
