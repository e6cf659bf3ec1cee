import time

import pytest

from tests.hw_sim.devices import wires


@pytest.mark.parametrize(("chip", "channels"), [("ads131m04", 4), ("ads131m08", 8)])
def test_identity_and_reset_values(on_board, chip, channels):
    @on_board(chip, given={"channels": channels})
    def _(channels):
        spi, length = wires.open_spi(1), 3 * (channels + 2)
        assert wires.exchange(spi, "", length)[:2] == bytes([0xFF, 0x20 + channels])
        found = [wires.ads_command(spi, 0xA000 + (address << 7), length=length) for address in (0, 2, 3)]
        assert [found[0] >> 8, *found[1:]] == [0x20 + channels, 0x0510, (1 << channels) - 1 << 8 | 0x0E]
        wires.exchange(spi, "A101", length)
        assert wires.exchange(spi, "", 6) == bytes.fromhex("E10100 051000")


def test_a_frame_is_the_worked_example_with_either_crc(on_board):
    @on_board("ads131m04", volts=(143e-9, -143e-9, 2, -2))
    def _():
        spi = wires.open_spi(1)
        wires.ads_sample(spi)
        assert wires.ads_sample(spi) == bytes.fromhex("050F00 000001 FFFFFF 7FFFFF 800000 986F00")
        wires.ads_command(spi, 0x6100, 0x0D10)
        frame = wires.ads_sample(spi)
        assert frame[:2] == b"\x0d\x0f"
        assert wires.words(frame[15:17], signed=False) == [wires.crc(frame[:15], 0x18005, 0xFFFF)]


def test_gain_input_selection_and_word_lengths(on_board):
    @on_board("ads131m04", volts=(0.15, -0.3, 1, 1))
    def _():
        spi = wires.open_spi(1)
        assert wires.ads_command(spi, 0x6200, 0x0002) == 0x4200
        wires.ads_command(spi, 0x6000 + (0x13 << 7), 1)
        wires.ads_command(spi, 0x6000 + (0x18 << 7), 3)
        assert wires.words(wires.ads_sample(spi), 3)[1:5] == [1 << 22, -(1 << 21), 0, -1118481]
        wires.ads_command(spi, 0x6100, 0x0310)
        assert wires.words(wires.ads_sample(spi, 24), 4)[1:3] == [1 << 22, -(1 << 21)]
        wires.exchange(spi, "61000000 00100000", 24)
        assert wires.words(wires.ads_sample(spi, 12))[1:3] == [1 << 14, -(1 << 13)]


def test_lock_reset_and_standby_commands(on_board):
    @on_board("ads131m04", virtual_time=False)
    def _():
        spi = wires.open_spi(1)
        wires.ads_command(spi, 0x6200, 0x0001)
        assert wires.ads_command(spi, 0x0555) == 0x0555
        assert wires.ads_command(spi, 0x6200, 0x0002) & 0x8000
        assert wires.ads_command(spi, 0x0655) == 0x0655
        assert wires.ads_command(spi, 0x0011, length=6) == 0x0011
        assert wires.ads_command(spi, 0xA200) == 1
        assert wires.ads_command(spi, 0x0011) == 0xFF24
        assert wires.ads_command(spi, 0xA200) == 0
        assert wires.ads_command(spi, 0x0022) == 0x0022
        drdy = wires.watch()
        assert not drdy.wait_edge_events(0.01)
        wires.ads_command(spi, 0x0033)
        assert drdy.wait_edge_events(5)


def test_a_wrong_input_crc_is_flagged_but_does_not_stop_a_write(on_board):
    @on_board("ads131m04")
    def _():
        def send(frame):
            return wires.words(wires.exchange(spi, frame, 18), signed=False)[0]

        spi, null = wires.open_spi(1), "000000 CC9C00"
        send("610000 111000")
        send(null)
        assert not send("620000 000300 000000") & 0x1000
        assert send("A20000" + f"{wires.crc(bytes.fromhex('A20000'), 0x11021, 0xFFFF):04X}") & 0x1000
        assert send(null) == 3


def test_a_long_pulse_resets_and_a_short_one_only_synchronises(on_board):
    # A reset takes 2,048 clocks, which is 250 us.
    @on_board("ads131m04")
    def _():
        spi, pin = wires.open_spi(1), wires.output(wires.RESET, high=True)
        wires.ads_command(spi, 0x6200, 0x0001)
        wires.pulse(pin, 240e-6)
        assert wires.exchange(spi, "", 18)[0] & 0x40
        assert wires.ads_command(spi, 0xA200) == 1
        wires.pulse(pin, 260e-6)
        assert wires.ads_sample(spi)[:2] == b"\xff\x24"


@pytest.mark.parametrize(
    ("clock", "faults", "period_ns"),
    [(0x0F0E, [], 250_000), (0x0F02, [], 31_250), (0x0F22, [], 15_625), (0x0F0E, ["slow-clkin=2"], 500_000)],
)
def test_drdy_edges_keep_the_chips_time(on_board, clock, faults, period_ns):
    @on_board("ads131m04", faults=faults, given={"clock": clock, "period_ns": period_ns})
    def _(clock, period_ns):
        wires.ads_command(wires.open_spi(1), 0x6180, clock)
        drdy, events = wires.watch(), []
        while len(events) < 50:
            events += drdy.read_edge_events()
            assert events[-1].timestamp_ns <= time.monotonic_ns()
        offsets = {event.timestamp_ns - event.line_seqno * period_ns for event in events}
        assert max(offsets) - min(offsets) <= 1


def test_a_slow_reader_finds_two_samples_and_a_gap_in_the_sequence(on_board):
    @on_board("ads131m04", volts=(0, 0, 0, 0), volts_per_s=0.01)
    def board():
        spi, drdy = wires.open_spi(1), wires.watch(events=16)
        time.sleep(0.02)
        events = drdy.read_edge_events(64)
        assert len(events) == 16
        assert events[0].line_seqno > 60
        # Standby stops new samples from arriving while the queue is looked at.
        wires.exchange(spi, "0022", 3)
        assert not wires.is_high(drdy)
        short = wires.words(wires.exchange(spi, "", 6), 3)[1]
        older, newer, again = (wires.words(wires.exchange(spi, "", 18), 3) for _ in range(3))
        assert short == older[1] < newer[1] == again[1]
        assert (newer[0] >> 8 & 15, again[0] >> 8 & 15) == (15, 0)
        assert wires.is_high(drdy)

    counters = board.counters()
    assert counters["conversions_read"] == 2
    assert counters["edges_dropped"] > 60


def test_a_conversion_that_ends_during_a_read_gives_no_edge(on_board):
    @on_board("ads131m04")
    def _():
        spi, drdy = wires.open_spi(1, hz=100_000), wires.watch()
        time.sleep(0.001)
        wires.exchange(spi, "", 18)
        time.sleep(0.001)
        times_ns = [event.timestamp_ns for event in drdy.read_edge_events(1024)]
        assert max(map(int.__sub__, times_ns[1:], times_ns)) >= 1_440_000


def test_a_stuck_drdy_gives_no_edges_until_it_is_freed(on_board):
    @on_board("ads131m04", faults=["stuck-drdy+0.1"], virtual_time=False)
    def _():
        opened_ns = time.monotonic_ns()
        drdy = wires.watch(events=1024)
        assert drdy.wait_edge_events(5)
        assert time.monotonic_ns() - opened_ns >= 100_000_000
        assert drdy.read_edge_events()[0].timestamp_ns - opened_ns >= 100_000_000


def test_a_frame_that_outlasts_the_timeout_is_ignored(on_board):
    @on_board("ads131m04")
    def _():
        spi = wires.open_spi(1, hz=20_000)
        wires.exchange(spi, "620000 000100", 18)
        spi.max_speed_hz = 10_000_000
        assert wires.ads_command(spi, 0xA200) == 0


def test_precomputed_samples_give_edges_whether_or_not_they_are_read(on_board):
    @on_board("ads131m04", precomputed=True, virtual_time=False)
    def _():
        spi, drdy, numbers = wires.open_spi(1), wires.watch(), []
        for reads in [False] * 3 + [True] * 100:
            assert drdy.wait_edge_events(5)
            numbers += [event.line_seqno for event in drdy.read_edge_events()]
            if reads:
                wires.exchange(spi, "", 18)
                wires.exchange(spi, "", 18)
        assert numbers == list(range(1, len(numbers) + 1))
