from libc.stdint cimport int16_t, int32_t, int64_t

from cython_ext.simd cimport LANES, MAX_CHANNELS, fold, lanes, load, ramp, splat, where_below

ctypedef fused sample:
    int16_t
    int32_t
    float
    double


cdef class SampleBuffer:
    cdef readonly int channels
    cdef readonly int64_t start, end
    cdef Py_ssize_t capacity
    cdef float[::1] _samples
    cdef unsigned char[::1] _bridged
    cdef float* samples
    cdef int64_t bridged_until
    cdef bint has_origin
    cdef double origin[MAX_CHANNELS]
    cdef float[::1] _origin_row

    cdef void restart(self, int64_t frame) noexcept nogil
    cdef void forget_before(self, int64_t frame) noexcept nogil
    cdef int append(self, const void* frames, int kind, Py_ssize_t count) except -1 nogil
    cdef float recentre(self, int channel) noexcept nogil
    cdef void pad(self, Py_ssize_t count) noexcept nogil
    cdef bint any_bridged(self, int64_t start, int64_t end) noexcept nogil
    cdef void mean(self, int64_t start, Py_ssize_t count, float* out) noexcept nogil


cdef enum:
    INT16, INT32, FLOAT32, FLOAT64


cdef inline int kind_of(const sample* samples) noexcept nogil:
    if sample is int16_t:
        return INT16
    elif sample is int32_t:
        return INT32
    elif sample is float:
        return FLOAT32
    else:
        return FLOAT64


cdef inline int kind_named(const char* format, Py_ssize_t sample_bytes) except -1 nogil:
    """From a buffer's format. Every supported processor is little-endian."""
    cdef char code = format[format[0] == b"<" or format[0] == b"="]
    if code == b"h":
        return INT16
    if (code == b"i" or code == b"l") and sample_bytes == 4:
        return INT32
    if code == b"f":
        return FLOAT32
    if code == b"d":
        return FLOAT64
    raise TypeError("expected samples of int16, int32, float32 or float64")


cdef inline const float* frame_at(SampleBuffer buffer, int64_t frame) noexcept nogil:
    return buffer.samples + (frame - buffer.start) * buffer.channels


cdef inline float trigger_sample(SampleBuffer buffer, const float* weights, int64_t frame) noexcept nogil:
    cdef const float* at = frame_at(buffer, frame)
    cdef float total = 0
    cdef int channel
    for channel in range(buffer.channels):
        total += at[channel] * weights[channel]
    return total


cdef inline lanes sum_frames(const float* at, int channels, Py_ssize_t count) noexcept nogil:
    """One group of channels, summed over frames. With few channels, a vector takes several frames."""
    cdef Py_ssize_t whole = count * channels // LANES
    cdef lanes rest
    if 2 * channels > LANES:
        return sum_vectors(at, channels, count)
    rest = where_below(load(at + whole * LANES), ramp(), splat(count * channels - whole * LANES))
    return fold(sum_vectors(at, LANES, whole) + rest, channels)


cdef inline lanes sum_vectors(const float* at, int stride, Py_ssize_t count) noexcept nogil:
    """Four running sums hide the adder's latency."""
    cdef lanes a = splat(0), b = a, c = a, d = a
    while count >= 4:
        a += load(at)
        b += load(at + stride)
        c += load(at + 2 * stride)
        d += load(at + 3 * stride)
        at += 4 * stride
        count -= 4
    if count & 2:
        a += load(at)
        b += load(at + stride)
        at += 2 * stride
    if count & 1:
        c += load(at)
    return (a + b) + (c + d)
