import glob
import os
import pathlib
import select
import sys
import time
from importlib.util import find_spec

import gpiod
import pytest

from tests.hw_sim.devices import wires
from tests.hw_sim.devices.conftest import KnownLight


@pytest.mark.parametrize(
    ("number", "label"), [(0, "pinctrl-bcm2711"), (4, "pinctrl-rp1"), (15, "tegra234-gpio")]
)
def test_the_header_is_found_by_its_label(on_board, number, label):
    @on_board("ad7606c", gpiochip=number, gpio_label=label, given={"number": number, "label": label})
    def _(number, label):
        paths = sorted(glob.glob("/dev/gpiochip*"))  # noqa: PTH207
        assert len(paths) == 2
        assert paths == sorted(map(str, pathlib.Path("/dev").glob("gpiochip*")))
        assert {"null", "spidev0.0", f"gpiochip{number}"} <= set(os.listdir("/dev"))  # noqa: PTH208
        assert all(gpiod.is_gpiochip_device(path) and pathlib.Path(path).is_char_device() for path in paths)
        assert os.access("/dev/spidev0.0", os.R_OK | os.W_OK)
        assert [path for path in paths if gpiod.Chip(path).get_info().label == label] == [
            f"/dev/gpiochip{number}"
        ]


def test_lines_have_one_owner_and_one_direction(on_board):
    @on_board("ad7606c")
    def _():
        with wires.output(5, high=True) as request:
            assert wires.is_high(request)
            assert gpiod.Chip("/dev/gpiochip0").get_line_info("GPIO5").used
            for taken in (5, 8):
                with wires.fails_with("EBUSY"):
                    wires.output(taken)
            request.reconfigure_lines(
                {5: gpiod.LineSettings(direction=wires.Direction.INPUT, active_low=True)}
            )
            assert wires.is_high(request)
            with wires.fails_with("EPERM"):
                request.set_value(5, wires.Value.ACTIVE)
        assert not wires.is_high(wires.output(5))


def test_a_killed_process_frees_its_lines(make_node, attach):
    board = attach(make_node(), light=KnownLight((0, 0, 0, 0)))
    claim = (
        "import gpiod, os; held = gpiod.request_lines('/dev/gpiochip0', {5: None}); os.kill(os.getpid(), 9)"
    )
    assert [board.run([sys.executable, "-c", claim]).returncode for _ in range(2)] == [-9, -9]


def test_a_native_loop_can_poll_and_read_a_request(on_board):
    @on_board("ad7606c", virtual_time=False)
    def _():
        spi, busy = wires.open_spi(2), wires.watch()
        os.set_blocking(busy.fd, False)
        for number, poller in enumerate((select.poll(), select.epoll()), start=1):
            poller.register(busy.fd, select.POLLIN)
            assert not poller.poll(0)
            with wires.fails_with("EAGAIN"):
                os.read(busy.fd, 48)
            before_ns = time.monotonic_ns()
            wires.exchange(spi, "", 8)
            assert poller.poll(5000)
            time_ns, *rest = wires.struct.unpack("QIIII24x", os.read(busy.fd, 480))
            assert before_ns < time_ns < time.monotonic_ns()
            assert rest == [2, wires.READY, number, number]
        with wires.fails_with("EINVAL"):
            os.read(busy.fd, 8)


@pytest.mark.skipif(not find_spec("lgpio"), reason="rpi-lgpio is not installed")
def test_rpi_lgpio_drives_and_waits_on_the_same_lines(on_board):
    @on_board("ads131m04", gpiochip=4, virtual_time=False)
    def board():
        from RPi import GPIO

        GPIO.setmode(GPIO.BCM)
        GPIO.setup(wires.READY, GPIO.IN)
        GPIO.setup(wires.RESET, GPIO.OUT, initial=GPIO.LOW)
        time.sleep(0.001)
        GPIO.output(wires.RESET, GPIO.HIGH)
        assert GPIO.wait_for_edge(wires.READY, GPIO.FALLING, timeout=60_000) == wires.READY
        assert GPIO.input(wires.READY) == GPIO.LOW
        GPIO.cleanup()

    assert board.counters()["resets"] == 1
