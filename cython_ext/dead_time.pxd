from libc.stdint cimport int64_t

from cython_ext.encode cimport Encoder
from cython_ext.history cimport History
from cython_ext.lowpass cimport LowPass
from cython_ext.repeats cimport Repeats
from cython_ext.trigger cimport Trigger


cdef class DeadTime:
    cdef History history
    cdef LowPass lowpass
    cdef Trigger trigger
    cdef Encoder encoder
    cdef Repeats repeats
    # Frames in which no pulse could be found, and those of them that were flat, at a rail too, or repeats.
    cdef readonly int64_t blind_frames, flat_frames, railed_frames, stuck_frames
    # The clock of the frames that were searched, and pulses that were found while it stood still.
    cdef readonly int64_t live_frames, pulses_while_blind
    # The frames for which the signal has been flat, flat or stuck, and noisier than `settled_sigma` allows.
    cdef readonly int64_t flat_run, dead_run, raised_run
    # The end of the last flat tile in a noisy signal, and the longest flat run in one of sparse counts.
    cdef int64_t flat_until, longest_lull
    # The frame up to which repeats are looked for.
    cdef int64_t searching_until
    cdef float settled_sigma
    # The signal has had noise; is of sparse counts; or has been flat from its start.
    cdef readonly bint has_noise, is_counted, is_silent
    cdef bint is_recovering
    cdef float least_step

    cdef bint is_constant(self, int64_t start, int64_t frames) noexcept nogil
    cdef bint look_ahead(self, bint is_recording) noexcept nogil
    cdef void count_tile(self) noexcept nogil
