from libc.stdint cimport int64_t

from cython_ext.history cimport History

cdef enum:
    MAX_PATCHES = 128


cdef struct Survey:
    # +1 or -1 if pulses of that sign fill the stream, else 0.
    int crowded
    float level
    float sigma
    # The stretches, each `span_cells` long, that show the background: one, or in a crowd every valley.
    int spans, span_cells
    int64_t span_start[MAX_PATCHES]


cdef struct Grain:
    # A quiet signal mostly repeats its last value, and `step` is then its resolution.
    bint is_noisy
    float step
    # Mostly zero and never less, as sparse photon counts are; and where zero lies from the history's origin.
    bint is_counted
    float zero


cdef void take_survey(
    const float* ring, int64_t start, int cells, float width, int polarity, bint may_crowd, Survey* survey
) noexcept nogil
cdef float sample_variance(History history, const float* weights, int64_t start, int64_t end) noexcept nogil
cdef Grain grain_of(
    History history, const float* weights, int64_t start, int64_t end, int64_t padded, float least_step
) noexcept nogil
