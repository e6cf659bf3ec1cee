from libc.stdint cimport int64_t

from cython_ext.sample_buffer cimport SampleBuffer


cdef class WaveformCapture:
    cdef double tokens, per_frame, burst
    cdef int64_t refilled_at
    cdef readonly object captured

    cdef bint take_token(self, int64_t frame) noexcept nogil
    cdef int copy(self, SampleBuffer buffer, int64_t number, int64_t start, int64_t end) except -1 with gil
