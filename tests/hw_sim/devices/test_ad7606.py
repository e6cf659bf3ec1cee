import time

import pytest

from tests.hw_sim.devices import wires

WITH_CONVST = {"gpio": {"reset": 22, "convst": 23, "busy": 24}}


def test_the_checking_crc_gives_the_data_sheets_examples():
    assert wires.crc(bytes.fromhex("064E"), 0x1755B) == 0x2137
    assert wires.crc(bytes.fromhex("6F00"), 0x107) == 0x36
    assert wires.crc(bytes.fromhex("050F00 000001 FFFFFF 7FFFFF 800000"), 0x11021, 0xFFFF) == 0x986F


@pytest.mark.parametrize(("chip", "identity"), [("ad7606c", 0x22), ("ad7606b", 0x14)])
def test_registers_start_at_their_reset_values(on_board, chip, identity):
    @on_board(chip, given={"identity": identity})
    def _(identity):
        spi = wires.open_spi(2)
        wires.exchange(spi, "4100")
        assert [wires.exchange(spi, "4100")[1] for _ in range(2)] == [0x80, 0]
        found = [wires.ad_read(spi, address) for address in (0x2F, 0x02, 0x03, 0x07, 0x11, 0x21)]
        assert found == [identity, 0x08, 0x33, 0, 0x80, 0x01], found


def test_no_samples_come_until_register_mode_is_left(on_board):
    @on_board("ad7606c")
    def _():
        spi = wires.open_spi(2)
        wires.exchange(spi, "6F00")
        assert wires.exchange(spi, "", 8) == bytes.fromhex("0022 0000 0000 0000")
        assert wires.words(wires.ad_sample(spi, 8)) == [3277, -6554, 1638, 22938]


def test_ranges_set_the_coding_and_clip(on_board):
    @on_board("ad7606c")
    def _():
        spi = wires.open_spi(2)
        wires.ad_configure(spi, "0355", "0410")
        assert wires.words(wires.ad_sample(spi, 8)) == [13107, 0, 6554, 32767]

    @on_board("ad7606b")
    def _():
        spi = wires.open_spi(2)
        wires.ad_configure(spi, "0351")
        assert wires.words(wires.ad_sample(spi, 4)) == [6554, -6554]


def test_inputs_follow_the_wiring_and_status_bytes_number_them(on_board):
    @on_board("ad7606c", adc={"inputs": {"p0": 8, "lcp": 2}})
    def _():
        spi = wires.open_spi(2)
        wires.ad_configure(spi, "0240")
        frame = wires.ad_sample(spi, 24)
        assert list(frame[2::3]) == [0x80 + number for number in range(8)]
        assert [word >> 8 for word in wires.words(frame, 3)] == [0, 1638, 0, 0, 0, 0, 0, 3277]


def test_test_pattern_carries_the_worked_crcs(on_board):
    @on_board("ad7606c")
    def _():
        spi = wires.open_spi(2)
        wires.ad_configure(spi, "2184")
        assert wires.ad_sample(spi, 10) == bytes.fromhex("ACCA 5CC5 A33A 5335 6858")
        wires.exchange(spi, "6F0036")
        wires.exchange(spi, bytes([2, 0, wires.crc(b"\2\0", 0x107)]))
        wires.exchange(spi, "000000")
        assert wires.ad_sample(spi, 18) == bytes.fromhex("ACCA 5CC5 A33A 5335 CAAC C55C 3AA3 3553 E0E2")


def test_register_frames_need_their_crc_once_it_is_on(on_board):
    @on_board("ad7606c")
    def _():
        def read(address):
            command = bytes([0x40 | address, 0])
            for _ in range(2):
                reply = wires.exchange(spi, command + bytes([wires.crc(command, 0x107)]))
            assert reply[2] == wires.crc(reply[:2], 0x107)
            return reply[1]

        spi = wires.open_spi(2)
        wires.ad_configure(spi, "2104")
        assert read(0x22) == 0
        wires.exchange(spi, "031149")
        assert (read(0x03), read(0x22), read(0x01) & 0x40) == (0x33, 0x04, 0x40)
        wires.exchange(spi, "031148")
        assert read(0x03) == 0x11


def test_only_the_first_of_several_writes_works_outside_register_mode(on_board):
    @on_board("ad7606c")
    def _():
        spi = wires.open_spi(2)
        wires.exchange(spi, "0311")
        wires.exchange(spi, "0411")
        assert (wires.ad_read(spi, 3), wires.ad_read(spi, 4)) == (0x11, 0x33)


def test_the_reset_pin_silences_the_chip_and_restores_its_registers(on_board):
    @on_board("ad7606c")
    def board():
        spi = wires.open_spi(2)
        wires.ad_configure(spi, "0311")
        with wires.output(wires.RESET, high=True):
            assert wires.ad_read(spi, 0x2F) == 0
        time.sleep(0.001)
        assert wires.ad_read(spi, 3) == 0x33

    assert board.counters()["resets"] == 1


def test_busy_lasts_as_long_as_the_conversion(on_board):
    @on_board("ad7606c", adc=WITH_CONVST)
    def board():
        spi, convst, busy = wires.open_spi(2), wires.output(wires.CONVST), wires.watch(wires.Edge.BOTH)
        assert wires.ad_sample(spi, 2) == b"\0\0"
        for oversampling, lasts_ns in (("0800", 650), ("0808", 256_000)):
            wires.ad_configure(spi, oversampling)
            wires.pulse(convst)
            rise, fall = busy.read_edge_events()
            assert (rise.event_type.name, fall.timestamp_ns - rise.timestamp_ns) == ("RISING_EDGE", lasts_ns)
            assert wires.words(wires.exchange(spi, "", 2)) == [3277]

    assert board.counters()["conversions"] == board.counters()["conversions_read"] == 2


def test_a_read_that_spans_the_end_of_busy_is_torn(on_board):
    @on_board("ad7606c")
    def board():
        spi = wires.open_spi(2, hz=250_000)
        wires.ad_configure(spi, "0807")
        time.sleep(0.001)
        wires.message(spi, [bytes(8)] * 2)

    assert board.counters()["frames_torn"] >= 1


def test_the_strapped_chip_has_no_registers_and_may_be_read_word_by_word(on_board):
    @on_board("ad7606", adc=WITH_CONVST)
    def _():
        spi, convst = wires.open_spi(2), wires.output(wires.CONVST)
        wires.pulse(convst)
        expected = [6554, -13107, 3277, 32767, 0, 0, 0, 0]
        assert wires.words(wires.exchange(spi, "6F00", 16)) == expected
        assert wires.words(wires.exchange(spi, "", 3)[:2]) == expected[:1]
        assert [wires.words(wires.exchange(spi, "", 2))[0] for _ in range(7)] == expected[1:]


def test_a_stuck_busy_stays_high_and_freezes_the_results(on_board):
    @on_board("ad7606c", faults=["stuck-busy"], virtual_time=False)
    def board():
        spi, busy = wires.open_spi(2), wires.watch()
        assert wires.ad_sample(spi, 8) == bytes(8)
        assert wires.is_high(busy)
        assert not busy.wait_edge_events(0.02)

    assert board.counters()["conversions"] == 0
