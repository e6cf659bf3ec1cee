from tests.hw_sim.devices import wires


def test_mcp3008_answers_the_worked_request_and_floats_before_it(on_board):
    @on_board("mcp3008", volts=(1, -1, 0.25, 1.65))
    def _():
        spi = wires.open_spi(0, hz=1_000_000)
        replies = [wires.exchange(spi, "01B000") for _ in range(20)]
        assert {wires.words(reply, 3)[0] & 0x7FF for reply in replies} == {512}
        assert len({reply[0] for reply in replies}) > 5
        assert wires.words(wires.exchange(spi, "019000"), 3)[0] & 0x7FF == 0
        # Differential, input 2 less input 3 and the reverse.
        assert [wires.words(wires.exchange(spi, pair), 3)[0] & 0x7FF for pair in ("012000", "013000")] == [
            0,
            434,
        ]


def test_mcp3208_repeats_its_result_backwards_until_chip_select_rises(on_board):
    @on_board("mcp3208", adc={"inputs": {"p0": 5}})
    def board():
        spi = wires.open_spi(3, hz=1_000_000)
        bits = f"{wires.words(wires.exchange(spi, '074000 074000'), 6, signed=False)[0]:048b}"
        result = f"{1241:012b}"
        assert bits[11:] == "0" + result + result[-2::-1] + "0" * 13

    assert board.counters()["conversions"] == 1


def test_the_clock_limit_follows_the_supply(on_board):
    def read():
        wires.exchange(wires.open_spi(0, hz=2_000_000), "060000")

    assert on_board("mcp3208")(read).counters()["frames_misclocked"] == 1
    assert on_board("mcp3208", adc={"range_v": [0, 5]})(read).counters()["frames_misclocked"] == 0
