"""Checking one frame from an ADC and unpacking its samples, for any chip that a FrameLayout describes."""

from libc.stdint cimport int32_t, uint8_t, uint16_t, uint32_t
from libc.stdlib cimport abs
from libc.string cimport memcpy

# Noise around 0 V can give a frame of all zeros or all ones. From further away, a dead line did.
cdef int NEAR_ZERO_COUNTS = 8
# A chip that has stopped converting repeats its last result, with a valid CRC. A run of repeats is refused
# once it is this unlikely, given how often results have repeated lately: after 3 to 72 of them.
cdef double UNLIKELY = 1e-7, LOWEST_REPEAT_SHARE = 0.01, HIGHEST_REPEAT_SHARE = 0.8
# A chip too coarse to show its own noise may repeat for ever, except that so many zeros are a dead line.
cdef int MAX_ZERO_FRAMES = 4096

cdef uint8_t REVERSED[256]
REVERSED = [int(f"{byte:08b}"[::-1], 2) for byte in range(256)]


cdef inline uint32_t field(const uint8_t* frame, int first_bit, int bits) noexcept nogil:
    cdef const uint8_t* at = frame + (first_bit >> 3)
    cdef uint32_t word = <uint32_t>at[0] << 24 | <uint32_t>at[1] << 16 | <uint32_t>at[2] << 8 | at[3]
    return word << (first_bit & 7) >> (32 - bits)


cdef inline bint is_flat(const uint8_t* frame, Py_ssize_t length) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(1, length):
        if frame[index] != frame[0]:
            return False
    return frame[0] == 0x00 or frame[0] == 0xFF


cdef inline bint is_mirrored(const uint8_t* frame, int first_bit, int bits) noexcept nogil:
    """Whether a sample is followed by itself, backwards, the two sharing their least significant bit."""
    cdef uint32_t both = field(frame, first_bit, 2 * bits - 1)
    cdef uint32_t backwards = REVERSED[both & 0xFF] << 8 | REVERSED[both >> 8 & 0xFF]
    return backwards >> (16 - bits) == both >> (bits - 1)


cdef class FrameDecoder:
    def __cinit__(self, layout):
        self.length, self.channels, self._bits = layout.length, len(layout.sample_bits), layout.bits
        self._signed, self._mirrored, self._noisy = layout.signed, layout.mirrored, layout.noisy
        self._repeat_share, self._run_chance = 0.5, 1
        self._new_data_bit = -1 if layout.new_data_bit is None else layout.new_data_bit
        width = 2 * self._bits - 1 if self._mirrored else self._bits
        if not (
            self.length <= MAX_FRAME_BYTES
            and 1 <= self.channels <= MAX_INPUTS
            and 1 <= width <= 24
            and all(0 <= bit <= 8 * self.length - width for bit in layout.sample_bits)
            and all(0 <= offset < self.length for offset, _, _ in layout.status)
            and self._new_data_bit < 8 * self.length
            and 0 <= layout.crc_bytes <= self.length - 2
        ):
            raise ValueError("the layout does not fit its frame")
        self._lowest, self._highest = layout.rails
        for channel, bit in enumerate(layout.sample_bits):
            self._sample_bits[channel] = bit
        for offset, mask, value in layout.status:
            self._status_mask[offset], self._status[offset] = mask, value
        if layout.crc:
            self._crc_bytes, self._crc_initial = layout.crc_bytes, layout.crc.initial
            self._crc_table = layout.crc.table

    cdef FrameStatus decode(self, const uint8_t* frame, int32_t* values, bint only_new) noexcept nogil:
        cdef Py_ssize_t channel
        cdef int32_t value
        cdef bint same = True, clipped = True, near_zero = True, dropped = False
        cdef bint flat = is_flat(frame, self.length), was_silent = self._silent
        cdef FrameStatus status = self._check(frame)
        self._silent = flat and (status != GOOD or not self._near_zero)
        if self._silent:
            return SILENT
        if status != GOOD:
            return status
        if only_new and self._new_data_bit >= 0 and not field(frame, self._new_data_bit, 1):
            return NOT_NEW
        for channel in range(self.channels):
            value = field(frame, self._sample_bits[channel], self._bits)
            if self._signed and value > self._highest:
                value -= 1 << self._bits
            same &= value == self._last[channel]
            clipped &= value == self._lowest or value == self._highest
            near_zero &= abs(value) <= NEAR_ZERO_COUNTS
            dropped |= value == 0 and self._last[channel] > NEAR_ZERO_COUNTS
            values[channel] = self._last[channel] = value
        # Without a CRC, the frames in which a line dies and comes back look whole.
        if not self._crc_bytes and (was_silent or (dropped and not self._signed)):
            return SILENT
        self._near_zero = near_zero
        if not self._noisy:
            self._zero_frames = min(self._zero_frames + 1, MAX_ZERO_FRAMES) if flat else 0
            return SILENT if self._zero_frames == MAX_ZERO_FRAMES else GOOD
        if not clipped and self._is_frozen(same):
            return SILENT if flat else FROZEN
        return GOOD

    cdef bint _is_frozen(self, bint same) noexcept nogil:
        if not same:
            self._run_chance = 1
        elif self._run_chance >= UNLIKELY:
            self._run_chance *= min(max(self._repeat_share, LOWEST_REPEAT_SHARE), HIGHEST_REPEAT_SHARE)
        if self._run_chance < UNLIKELY:
            return True
        # The small term keeps a long decay out of the slow subnormal range.
        self._repeat_share += (same + 1e-9 - self._repeat_share) / 256
        return False

    cdef FrameStatus _check(self, const uint8_t* frame) noexcept nogil:
        cdef Py_ssize_t index
        cdef uint8_t wrong = 0
        cdef uint16_t crc = self._crc_initial
        if self._crc_bytes:
            for index in range(self._crc_bytes):
                crc = <uint16_t>(crc << 8) ^ self._crc_table[crc >> 8 ^ frame[index]]
            if crc != field(frame, 8 * self._crc_bytes, 16):
                return CORRUPT
        if self._mirrored:
            for index in range(self.channels):
                if not is_mirrored(frame, self._sample_bits[index], self._bits):
                    return CORRUPT
        for index in range(self.length):
            wrong |= (frame[index] & self._status_mask[index]) ^ self._status[index]
        return BAD_STATUS if wrong else GOOD

    def unpack(self, bytes frame not None, bint only_new=False):
        cdef uint8_t padded[FRAME_BUFFER_BYTES]
        cdef int32_t values[MAX_INPUTS]
        if len(frame) != self.length:
            raise ValueError(f"expected a frame of {self.length} bytes")
        frame += bytes(4)
        memcpy(padded, <const char*>frame, len(frame))
        status = self.decode(padded, values, only_new)
        return status, [values[channel] for channel in range(self.channels if status == GOOD else 0)]
