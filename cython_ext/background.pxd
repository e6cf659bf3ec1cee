from libc.stdint cimport int64_t

from cython_ext.baseline cimport Baseline
from cython_ext.history cimport History
from cython_ext.lanes cimport MAX_CHANNELS
from cython_ext.lowpass cimport LowPass
from cython_ext.trigger cimport Trigger

cdef enum:
    SURVEY_WIDTHS = 32
    SHORTEST_SURVEY_WIDTHS = 8


cdef class Background:
    cdef History history
    cdef Baseline baseline
    cdef LowPass lowpass
    cdef Trigger trigger
    cdef int64_t look_back_frames
    # The first cell whose frames the history may still hold.
    cdef int64_t first_held_cell
    cdef int cells_unsure, tiles_until_opening
    cdef int64_t audited_cell
    # The noise when it last proved to be noise, and when it last came under suspicion.
    cdef float confirmed_sigma, suspect_sigma
    # How far the trigger's signal has been moved at once, until the scanner takes it.
    cdef float step
    # False for sparse counts, which lie on a floor as a crowd of pulses does.
    cdef bint may_crowd
    cdef float opening_level[MAX_CHANNELS]

    cdef void survey_opening(self) noexcept nogil
    cdef void return_to_opening(self, int64_t frame) noexcept nogil
    cdef void move_origin(self, int channel, float moved) noexcept nogil
    cdef void follow(self) noexcept nogil
    cdef bint is_white(self) noexcept nogil
    cdef bint is_suspect(self) noexcept nogil
    cdef void confirm_if_unchanged(self) noexcept nogil
    cdef int64_t frames_needed(self) noexcept nogil
