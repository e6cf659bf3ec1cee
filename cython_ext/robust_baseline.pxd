from libc.stdint cimport int64_t

from cython_ext.sample_buffer cimport SampleBuffer

cdef enum:
    MAX_PATCHES = 128


cdef struct RobustEstimate:
    # +1 or -1 if pulses of that sign fill the stream, else 0.
    int crowded
    float level
    float sigma
    # The stretches, each `span_cells` long, that show the background: one, or in a crowd every valley.
    int spans, span_cells
    int64_t span_start[MAX_PATCHES]


cdef void estimate_robustly(
    const float* ring, int64_t start, int cells, float width, int polarity, bint may_crowd, RobustEstimate* found
) noexcept nogil
cdef bint holds_pulses(const float* ring, int64_t start, int cells, float width, float threshold) noexcept nogil
cdef float sample_variance(SampleBuffer buffer, int64_t start, int64_t end) noexcept nogil
