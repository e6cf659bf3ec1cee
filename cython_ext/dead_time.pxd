from libc.stdint cimport int64_t

from cython_ext.encode cimport Encoder
from cython_ext.lowpass cimport LowPass
from cython_ext.repeats cimport Repeats
from cython_ext.resolution cimport Resolution
from cython_ext.sample_buffer cimport SampleBuffer
from cython_ext.trigger cimport Trigger


cdef class DeadTime:
    cdef SampleBuffer buffer
    cdef LowPass lowpass
    cdef Trigger trigger
    cdef Encoder encoder
    cdef Repeats repeats
    cdef const Resolution* resolution
    # Frames in which no pulse could be found, and those of them that were flat, at a rail too, or repeats.
    cdef readonly int64_t blind_frames, flat_frames, railed_frames, stuck_frames
    # The clock of the frames that were searched, and pulses that were found while it stood still.
    cdef readonly int64_t live_frames, pulses_while_blind
    # The frames for which the signal has been flat, flat or stuck, and noisier than `settled_sigma` allows.
    cdef readonly int64_t flat_run, dead_run, raised_run
    # The end of the last flat tile in a noisy signal, and the longest flat run in one of sparse counts.
    cdef int64_t flat_until, longest_pause
    # The frame up to which repeats are looked for.
    cdef int64_t searching_until
    cdef float settled_sigma
    # The signal has been flat from its start; the threshold has not yet come down from a disturbance.
    cdef bint is_silent, is_recovering

    cdef bint is_constant(self, int64_t start, int64_t frames) noexcept nogil
    cdef bint look_ahead(self, bint is_recording) noexcept nogil
    cdef void count_tile(self) noexcept nogil
    cdef void count_frames(self, int64_t live, int64_t blind) noexcept nogil
    cdef void count_pulse(self) noexcept nogil
    cdef void begin_pass(self) noexcept nogil
    cdef void expect_silence(self, bint is_silent) noexcept nogil
    cdef void end_dead_run(self) noexcept nogil
    cdef void accept_noise(self, float sigma) noexcept nogil
