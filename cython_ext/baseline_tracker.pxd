from libc.stdint cimport int64_t

from cython_ext.baseline cimport Baseline
from cython_ext.lowpass cimport LowPass
from cython_ext.mains_lock cimport MainsLock
from cython_ext.resolution cimport Resolution
from cython_ext.sample_buffer cimport SampleBuffer
from cython_ext.simd cimport MAX_CHANNELS
from cython_ext.trigger cimport Trigger

cdef enum:
    ESTIMATE_WIDTHS = 32
    SHORTEST_ESTIMATE_WIDTHS = 8


cdef class BaselineTracker:
    cdef SampleBuffer buffer
    cdef Baseline baseline
    cdef LowPass lowpass
    cdef Trigger trigger
    cdef Resolution resolution
    cdef MainsLock mains_lock
    cdef int64_t look_back_frames
    # The first cell whose frames the buffer may still hold.
    cdef int64_t first_held_cell
    cdef int cells_since_update, tiles_until_opening
    cdef int64_t audited_cell, last_excursion_end
    # The noise when it last proved to be noise, and when it last came under suspicion.
    cdef float confirmed_sigma, suspect_sigma
    # How far the trigger's signal has been moved at once, until the pulse finder takes it.
    cdef float step
    cdef float opening_level[MAX_CHANNELS]

    cdef void estimate_opening(self, int64_t start, int64_t end, int64_t padded) noexcept nogil
    cdef void return_to_opening(self, int64_t frame) noexcept nogil
    cdef void move_origin(self, int channel, float moved) noexcept nogil
    cdef void follow(self) noexcept nogil
    cdef bint is_white(self) noexcept nogil
    cdef bint takes_pulses_for_noise(self) noexcept nogil
    cdef bint is_suspect(self) noexcept nogil
    cdef void confirm_if_unchanged(self) noexcept nogil
    cdef int64_t frames_needed(self) noexcept nogil
