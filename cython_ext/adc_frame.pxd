from libc.stdint cimport int32_t, uint8_t, uint16_t


cdef enum:
    MAX_FRAME_BYTES = 64
    MAX_INPUTS = 16
    # A field is read as one 32-bit word, which may reach past the end of the frame.
    FRAME_BUFFER_BYTES = MAX_FRAME_BYTES + 4


# The same numbers as FrameStatus in edge.acquire.chips.driver.
cdef enum FrameStatus:
    GOOD, NOT_NEW, LATE, SILENT, CORRUPT, BAD_STATUS, FROZEN, NO_DATA, SHORT_TRANSFER, FRAME_STATUSES


cdef class FrameDecoder:
    cdef readonly Py_ssize_t length, channels
    cdef int _bits, _crc_bytes, _new_data_bit, _zero_frames
    cdef bint _signed, _mirrored, _noisy, _near_zero, _silent
    cdef double _repeat_share, _run_chance
    cdef int32_t _lowest, _highest
    cdef uint16_t _crc_initial
    cdef uint16_t _crc_table[256]
    cdef int _sample_bits[MAX_INPUTS]
    cdef int32_t _last[MAX_INPUTS]
    cdef uint8_t _status_mask[MAX_FRAME_BYTES]
    cdef uint8_t _status[MAX_FRAME_BYTES]

    cdef FrameStatus decode(self, const uint8_t* frame, int32_t* values, bint only_new) noexcept nogil
    cdef bint _is_frozen(self, bint same) noexcept nogil
    cdef FrameStatus _check(self, const uint8_t* frame) noexcept nogil
