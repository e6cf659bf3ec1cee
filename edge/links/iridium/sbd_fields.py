"""Numbers in few bits. Each code states what it keeps, and limits are only ever rounded outwards."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

from edge.contracts.intervals import Estimate

# A magnitude is 0, unknown, or one of 4,094 steps of 0.82% from 1.5e-5 to 4.3e9.
MAGNITUDE_BITS = 12
_UNKNOWN = (1 << MAGNITUDE_BITS) - 1
_LEAST_LOG2, _MOST_LOG2 = -16, 32
_STEPS_PER_OCTAVE = (_UNKNOWN - 2) / (_MOST_LOG2 - _LEAST_LOG2)
# A count is exact up to 1,023, and beyond that within 0.1%.
COUNT_BITS, _MANTISSA_BITS = 14, 9
# An estimate is a magnitude, which is its upper limit, and then one code for its value and lower limit as
# shares of that. The lower limit has steps twice as long, and is never above the value, which saves a bit.
# The last codes are for an estimate with no upper limit, whose magnitude is its value.
_SHARES_BITS, _STEPS = 14, 253
_FIRST_CODES = list(accumulate((value // 2 + 1 for value in range(_STEPS + 1)), initial=0))


class BitWriter:
    """Fields one after another, most significant bit first."""

    def __init__(self) -> None:
        self._value, self._length = 0, 0

    def put(self, value: int, bits: int) -> None:
        if not 0 <= value < 1 << bits:
            raise ValueError(f"{value} does not fit in {bits} bits")
        self._value, self._length = self._value << bits | value, self._length + bits

    def put_share(self, share: float, bits: int) -> None:
        self.put(round(min(max(share, 0), 1) * ((1 << bits) - 1)), bits)

    def put_magnitude(self, value: float | None, upwards: bool | None = None) -> float | None:
        """Returns what will be read. It is the nearest step, unless `upwards` is true or false."""
        if value is None or not 0 <= value <= 2**_MOST_LOG2:
            code = _UNKNOWN
        elif value == 0:
            code = 0
        else:
            steps = (math.log2(value) - _LEAST_LOG2) * _STEPS_PER_OCTAVE
            whole = round(steps) if upwards is None else math.ceil(steps) if upwards else math.floor(steps)
            code = min(max(whole + 1, int(upwards is not False)), _UNKNOWN - 1)
        self.put(code, MAGNITUDE_BITS)
        return _magnitude(code)

    def put_count(self, count: int) -> None:
        shift = max(count.bit_length() - _MANTISSA_BITS - 1, 0)
        self.put((shift << _MANTISSA_BITS) + round(count / (1 << shift)), COUNT_BITS)

    def put_estimate(self, estimate: Estimate | None) -> None:
        if estimate is None:
            top = self.put_magnitude(None)
        elif estimate.high is None:
            top = self.put_magnitude(estimate.value, upwards=False)
        else:
            top = self.put_magnitude(estimate.high, upwards=True)
        value, low = (estimate.value / top, estimate.low / top) if estimate and top else (0, 0)
        value_steps, low_steps = (min(max(share, 0), 1) * _STEPS for share in (value, low))
        row = _STEPS + 1 if estimate and estimate.high is None else round(value_steps)
        self.put(_FIRST_CODES[row] + min(int(low_steps), row) // 2, _SHARES_BITS)

    def put_choices(self, chosen: Iterable[Any], among: Sequence[Sequence[Any]]) -> None:
        """As the digits of one number, which wastes less than a field for each."""
        code = 0
        for choice, choices in zip(chosen, among, strict=True):
            code = code * len(choices) + choices.index(choice)
        self.put(code, _choices_bits(among))

    def put_bytes(self, content: bytes) -> None:
        self.put(int.from_bytes(content, "big"), 8 * len(content))

    def packed(self) -> bytes:
        return (self._value << -self._length % 8).to_bytes((self._length + 7) // 8, "big")


class BitReader:
    def __init__(self, content: bytes) -> None:
        self._value, self.bits_left = int.from_bytes(content, "big"), 8 * len(content)

    def take(self, bits: int) -> int:
        if bits > self.bits_left:
            raise ValueError("it ends too soon")
        self.bits_left -= bits
        return self._value >> self.bits_left & (1 << bits) - 1

    def take_share(self, bits: int) -> float:
        return self.take(bits) / ((1 << bits) - 1)

    def take_magnitude(self) -> float | None:
        return _magnitude(self.take(MAGNITUDE_BITS))

    def take_count(self) -> int:
        code = self.take(COUNT_BITS)
        shift = max((code >> _MANTISSA_BITS) - 1, 0)
        return code - (shift << _MANTISSA_BITS) << shift

    def take_choices(self, among: Sequence[Sequence[Any]]) -> list[Any]:
        code, chosen = self.take(_choices_bits(among)), []
        for choices in reversed(among):
            code, at = divmod(code, len(choices))
            chosen.append(choices[at])
        if code:
            raise ValueError("it holds a code that has no meaning")
        return chosen[::-1]

    def take_estimate(self) -> Estimate | None:
        top, code = self.take_magnitude(), self.take(_SHARES_BITS)
        if top is None:
            return None
        row = bisect_right(_FIRST_CODES, code) - 1
        value, low = min(row / _STEPS, 1), min(2 * (code - _FIRST_CODES[row]) / _STEPS, 1)
        return Estimate(value * top, low * top, None if row > _STEPS else top)

    def take_estimate_of_version_1(self, is_lower_bound: bool) -> Estimate | None:
        top, value, low = self.take_magnitude(), self.take_share(8), self.take_share(7)
        if top is None:
            return None
        return Estimate(value * top, min(low, value) * top, None if is_lower_bound else top)

    def take_bytes(self, count: int | None = None) -> bytes:
        """By default, all that are left."""
        count = self.bits_left // 8 if count is None else count
        return self.take(8 * count).to_bytes(count, "big")


def _choices_bits(among: Sequence[Sequence[Any]]) -> int:
    return (math.prod(map(len, among)) - 1).bit_length()


def _magnitude(code: int) -> float | None:
    return None if code == _UNKNOWN else 2 ** (_LEAST_LOG2 + (code - 1) / _STEPS_PER_OCTAVE) if code else 0.0
