from dataclasses import replace

import numpy as np
import pytest

from cython_ext.adc_frame import FrameDecoder
from edge.acquire.chips import default_wiring, driver_for
from edge.acquire.chips.ad7606 import DATA_CRC
from edge.acquire.chips.driver import FrameStatus
from tests.edge.acquire.delivery import rig


def layout_of(chip, channels=4):
    return driver_for(default_wiring(chip, rig(channels))[0], rig(channels)).plan.layout


def words(*values):
    return np.array(values, ">i2").tobytes()


def ad7606c_frame(values, status=0):
    body = b"".join(words(value) + bytes([status | number]) for number, value in enumerate(values))
    return body + DATA_CRC.of(body)


def mcp3208_frame(values, floating="10110101"):
    bits = "".join(f"{floating}0{value:012b}{f'{value:012b}'[-2::-1]}" for value in values)
    return int(bits, 2).to_bytes(len(bits) // 8, "big")


def statuses(decoder, frames):
    return [decoder.unpack(frame)[0] for frame in frames]


ADS131_EXAMPLE = bytes.fromhex("050F00 000001 FFFFFF 7FFFFF 800000 986F00")


def test_the_worked_ads131_frame():
    layout = layout_of("ads131m04")
    # Its status has the reset flag set, which in the middle of a run is a fault.
    assert FrameDecoder(layout).unpack(ADS131_EXAMPLE) == (FrameStatus.BAD_STATUS, [])
    unchecked = FrameDecoder(replace(layout, status=()))
    assert unchecked.unpack(ADS131_EXAMPLE, True) == (FrameStatus.GOOD, [1, -1, 2**23 - 1, -(2**23)])


@pytest.mark.parametrize(
    ("chip", "build", "values"),
    [("ad7606c", ad7606c_frame, [-32768, 32767, -1, 5]), ("mcp3208", mcp3208_frame, [4095, 0, 1234, 2048])],
)
def test_no_flipped_bit_moves_a_sample_by_more_than_a_count(chip, build, values):
    frame = build(values)
    assert FrameDecoder(layout_of(chip)).unpack(frame) == (FrameStatus.GOOD, values)
    for bit in range(8 * len(frame)):
        damaged = (int.from_bytes(frame, "big") ^ 1 << bit).to_bytes(len(frame), "big")
        status, found = FrameDecoder(layout_of(chip)).unpack(damaged)
        if status == FrameStatus.GOOD:
            assert chip == "mcp3208"
            assert np.abs(np.subtract(found, values)).max() <= 1


def test_a_reset_flag_is_refused_despite_a_good_crc():
    frame = ad7606c_frame([1, 2, 3, 4], status=0x80)
    assert statuses(FrameDecoder(layout_of("ad7606c")), [frame]) == [FrameStatus.BAD_STATUS]


@pytest.mark.parametrize("level", [0x00, 0xFF])
@pytest.mark.parametrize("chip", ["ad7606c", "ad7606", "ads131m04", "mcp3008"])
def test_a_dead_line_is_noticed(chip, level):
    layout = layout_of(chip)
    assert statuses(FrameDecoder(layout), [bytes([level] * layout.length)] * 3) == [FrameStatus.SILENT] * 3


def test_the_frames_in_which_a_line_dies_and_returns_are_dropped():
    frames = [mcp3208_frame(values, "0" * 8) for values in ([90, 90], [90, 0], [0, 0], [0, 90], [90, 90])]
    assert statuses(FrameDecoder(layout_of("mcp3208", 2)), frames) == [0, *[FrameStatus.SILENT] * 3, 0]


def test_a_coarse_chip_may_rest_on_one_code_but_not_for_ever_on_zero():
    decoder = FrameDecoder(layout_of("mcp3208", 1))
    assert set(statuses(decoder, [mcp3208_frame([3])] * 5000)) == {FrameStatus.GOOD}
    zeros = statuses(decoder, [bytes(4)] * 5000)
    assert zeros == [FrameStatus.GOOD] * 4095 + [FrameStatus.SILENT] * 905


@pytest.mark.parametrize(("noise_counts", "most_repeats"), [(0.45, 72), (30, 5)])
def test_repeats_are_judged_against_the_noise(noise_counts, most_repeats):
    decoder = FrameDecoder(layout_of("ad7606", 1))
    noise = np.rint(np.random.default_rng(0).normal(0, noise_counts, 5000))
    assert statuses(decoder, map(words, noise + 100)).count(FrameStatus.GOOD) >= 4995
    stuck = statuses(decoder, [words(777)] * 100)
    assert set(stuck[most_repeats + 1 :]) == {FrameStatus.FROZEN}


def test_a_clipped_signal_is_not_a_frozen_chip():
    assert set(statuses(FrameDecoder(layout_of("ad7606", 1)), [words(32767)] * 500)) == {FrameStatus.GOOD}


@pytest.mark.parametrize("change", [{"length": 100}, {"sample_bits": (200,)}, {"status": ((14, 1, 1),)}])
def test_a_layout_must_fit_its_frame(change):
    with pytest.raises(ValueError, match="does not fit"):
        FrameDecoder(replace(layout_of("ad7606c"), **change))
