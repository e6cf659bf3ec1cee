import os
import pathlib
import select
import sys
import threading
import time

import pytest
import spidev

from edge.contracts.errors import PolarpulseError
from tests.hw_sim.devices import wires
from tests.hw_sim.devices.conftest import KnownLight
from tests.support.waiting import wait_for


@pytest.mark.parametrize(("bufsiz", "most"), [(4096, 32), (8192, 64)])
def test_each_transfer_takes_128_bytes_of_bufsiz(on_board, bufsiz, most):
    @on_board("ad7606c", bufsiz=bufsiz, given={"bufsiz": bufsiz, "most": most})
    def board(bufsiz, most):
        assert pathlib.Path("/sys/module/spidev/parameters/bufsiz").read_text() == f"{bufsiz}\n"
        spi = wires.open_spi(2)
        assert wires.message(spi, [bytes(8)] * most)[0] == 8 * most
        with wires.fails_with("EMSGSIZE"):
            wires.message(spi, [bytes(8)] * (most + 1))
        with wires.fails_with("EMSGSIZE"):
            os.read(spi.fileno(), bufsiz + 1)

    assert board.counters()["messages_refused"] == 2


def test_512_transfers_send_nothing_and_report_no_error(on_board):
    @on_board("ad7606c", bufsiz=65536)
    def board():
        spi = wires.open_spi(2)
        assert wires.message(spi, [bytes(2)] * 511)[0] == 1022
        assert wires.message(spi, [bytes(2)] * 512)[0] == 0

    assert board.counters()["frames"] == 511


def test_settings_that_a_pi_refuses_and_devices_that_it_lacks(on_board):
    @on_board("ad7606c")
    def _():
        spi = wires.open_spi(2)
        for name, value in (("bits_per_word", 16), ("lsbfirst", True), ("loop", True), ("max_speed_hz", 0)):
            with wires.fails_with("EINVAL"):
                setattr(spi, name, value)
        with wires.fails_with("ENOENT"):
            spidev.SpiDev(0, 1)


@pytest.mark.parametrize(
    ("label", "faults", "frame_ns"),
    [
        ("pinctrl-rp1", [], 13_200),
        ("pinctrl-bcm2711", [], 13_328),
        ("pinctrl-rp1", ["slow-sclk=2"], 16_400),
        ("pinctrl-rp1", ["slow-bus=1.5"], 19_800),
    ],
)
def test_a_batch_takes_its_bits_and_10_us_a_frame(on_board, label, faults, frame_ns):
    @on_board("ad7606c", gpio_label=label, faults=faults, given={"frame_ns": frame_ns})
    def _(frame_ns):
        spi, busy = wires.open_spi(2, hz=20_000_000), wires.watch()
        assert wires.seconds_taken(wires.message, spi, [bytes(8)] * 32) >= 31 * frame_ns / 1e9
        time.sleep(0.001)
        times_ns = [event.timestamp_ns for event in busy.read_edge_events(64)]
        assert abs((times_ns[31] - times_ns[0]) / 31 - frame_ns) < 2


def test_chip_select_stays_low_unless_a_middle_transfer_changes_it(on_board):
    @on_board("ad7606c")
    def board():
        spi = wires.open_spi(2)
        whole = wires.ad_sample(spi, 8)
        assert b"".join(wires.message(spi, [bytes(4)] * 2, cs_change=False)[1]) == whole
        assert wires.message(spi, [bytes(4)], keep_selected=True)[1] == [whole[:4]]
        assert bytes(spi.readbytes(4)) == whole[4:]
        spi.writebytes([0x6F, 0])
        assert spi.readbytes(2) == [0, 0x22]

    assert board.counters()["frames"] == 6


@pytest.mark.parametrize(("mode", "hz"), [(0, 10_000_000), (2, 100_000_000)])
def test_a_wrong_mode_or_too_fast_a_clock_shifts_the_data(on_board, mode, hz):
    @on_board("ad7606c", given={"mode": mode, "hz": hz})
    def board(mode, hz):
        assert wires.words(wires.ad_sample(wires.open_spi(mode, hz), 2)) == [3277 >> 1]

    assert board.counters()["frames_misclocked"] == 2


def test_light_is_converted_by_the_monotonic_clock_beyond_the_rings_length(on_board):
    @on_board("ad7606", volts=(0, 0, 0, 0), volts_per_s=0.25)
    def _():
        def sample():
            wires.ad_sample(spi, 16)
            volts = wires.words(wires.ad_sample(spi, 16))[0] * 5 / 32768
            return busy.read_edge_events()[2].timestamp_ns / 1e9 - volts / 0.25

        spi, busy = wires.open_spi(2), wires.watch(wires.Edge.RISING)
        zero_s = sample()
        time.sleep(2.1)
        assert abs(sample() - zero_s) < 1e-3


def test_bit_errors_come_at_their_rate_and_are_counted(on_board, tmp_path):
    @on_board("ad7606", volts=(0, 0, 0, 0), faults=["bit-errors=1e-2"])
    def board():
        spi = wires.open_spi(2)
        frames = [wires.exchange(spi, "", 16) for _ in range(1000)]
        assert 1150 < int.from_bytes(b"".join(frames), "big").bit_count() < 1410
        pathlib.Path("corrupted").write_text(str(sum(map(any, frames))))

    assert board.counters()["frames_corrupted"] == int((tmp_path / "corrupted").read_text())


@pytest.mark.parametrize(("kind", "byte"), [("miso-high", 0xFF), ("miso-low", 0)])
def test_a_stuck_miso_keeps_to_its_times(on_board, kind, byte):
    @on_board("ad7606c", faults=[f"{kind}@0.05+0.3"], given={"byte": byte})
    def _(byte):
        earliest_s, spi, latest_s = time.monotonic(), wires.open_spi(2), time.monotonic()
        wires.ad_sample(spi, 8)
        seen = set()
        while (before_s := time.monotonic()) < latest_s + 0.4:
            stuck, after_s = wires.exchange(spi, "", 8) == bytes([byte] * 8), time.monotonic()
            if after_s < earliest_s + 0.05 or before_s > latest_s + 0.35:
                assert not stuck
            elif before_s > latest_s + 0.05 and after_s < earliest_s + 0.35:
                assert stuck
            seen.add(stuck)
        assert seen == {False, True}


def test_a_timeout_fails_the_call_and_a_stall_holds_it(on_board):
    @on_board("ad7606c", faults=["timeout=0.02"])
    def board():
        with wires.fails_with("ETIMEDOUT"):
            wires.exchange(wires.open_spi(2), "", 8)

    assert board.counters()["timeouts"] == 1

    @on_board("ad7606c", faults=["stall+0.1"])
    def _():
        assert wires.seconds_taken(lambda: wires.exchange(wires.open_spi(2), "", 8)) >= 0.1


def test_virtual_time_passes_by_transfers_and_sleeps_but_not_by_work_or_locks(on_board):
    @on_board("ad7606c")
    def _():
        spi = wires.open_spi(2, hz=1_000_000)
        # 64 bits and the call; then Python's sleep, and the one that it used before 3.11.
        assert 72e-6 < wires.seconds_taken(wires.exchange, spi, "", 8) < 73e-6
        assert 0.01 < wires.seconds_taken(time.sleep, 0.01) < 0.010_002
        assert 0.01 < wires.seconds_taken(select.select, [], [], [], 0.01) < 0.010_003
        for _ in range(2):
            began_s = time.time()
            assert wires.seconds_taken(threading.Event().wait, 0.05) < 1e-5
            assert time.time() - began_s > 0.049


def test_the_chip_outlives_a_process_but_not_an_injected_reset(on_board):
    # The chip is deaf for 274 us after a reset, and no virtual time would pass between the processes.
    @on_board("ad7606c", virtual_time=False)
    def board():
        wires.ad_configure(wires.open_spi(2), "0311")

    read = "import spidev; s = spidev.SpiDev(0, 0); s.xfer2([0x43, 0]); print(hex(s.xfer2([0, 0])[1]))"
    assert board.run([sys.executable, "-c", read]).stdout == "0x11\n"
    board.inject("reset")
    assert board.run([sys.executable, "-c", read]).stdout == "0x33\n"


@pytest.mark.parametrize(("chip", "mode", "length"), [("ad7606c", 2, 8), ("ads131m04", 1, 18)])
def test_precomputed_frames_repeat_and_take_no_bus_time(on_board, chip, mode, length):
    given = {"mode": mode, "length": length}

    @on_board(chip, volts=(0, 0, 0, 0), volts_per_s=50, precomputed=True, virtual_time=False, given=given)
    def _(mode, length):
        # At this clock the bus would take minutes, and the test's own deadline would pass.
        spi = wires.open_spi(mode, hz=1000)
        frames = [wires.exchange(spi, "", length) for _ in range(8200)][4:]
        assert frames[:4096] == frames[4096:8192]
        assert len(set(frames)) > 3000


def test_an_error_in_the_simulation_is_raised_on_closing(make_node, attach):
    class FailingLight(KnownLight):
        def light(self, frames):
            if self.frames >= 200_000:
                failed.set()
                raise PolarpulseError("out of light")
            return super().light(frames)

    failed = threading.Event()
    board = attach(make_node(), light=FailingLight((0, 0, 0, 0)))
    board.run(["sh", "-c", ": < /dev/spidev0.0"], check=True)
    assert failed.wait(120)
    with pytest.raises(PolarpulseError, match="out of light"):
        board.close()


def test_a_command_waits_for_late_light(on_board):
    class LateLight(KnownLight):
        def light(self, frames):
            if self.frames == 200_000:
                wait_for(lambda: boards[0].counters()["light_waits"])
            return super().light(frames)

    boards = []

    @on_board("mcp3208", light=LateLight((1, 0, 0, 0)), on_attach=boards.append)
    def board():
        spi, end_s = wires.open_spi(0, hz=1_000_000), time.monotonic() + 1.1
        while time.monotonic() < end_s:
            time.sleep(0.02)
            assert wires.words(wires.exchange(spi, "060000"), 3)[0] & 0xFFF == 1241

    assert board.counters()["light_waits"] >= 1


def test_without_light_messages_fail_rather_than_hang(on_board, monkeypatch):
    monkeypatch.setattr("hw_sim.devices.board.LIGHT_PATIENCE_NS", 10_000_000)
    monkeypatch.setattr("hw_sim.devices.light.LEAD_S", 0.01)
    monkeypatch.setattr("hw_sim.devices.light.LightSupply.start", lambda _supply: None)

    @on_board("mcp3208")
    def _():
        spi = wires.open_spi(0, hz=1_000_000)
        time.sleep(0.02)
        with wires.fails_with("EIO"):
            wires.exchange(spi, "060000")


def test_a_device_cannot_be_opened_once_the_board_is_gone(on_board):
    @on_board("mcp3208", virtual_time=False)
    def _():
        pathlib.Path(os.environ["POLARPULSE_BOARD"], "board").unlink()
        with wires.fails_with("ENODEV"):
            wires.open_spi(0)
