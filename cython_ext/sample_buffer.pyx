"""A sliding buffer of the latest frames, as float32 relative to an origin, so that offsets cost no precision."""

from libc.math cimport fabsf
from libc.string cimport memchr, memmove, memset

from cython_ext.simd cimport groups_of, kernel, store

import numpy as np

cdef enum:
    ROW_FRAMES = 64
    RECENTRING_FRAMES = 16
    # Times the noise. Sums of samples this far from the origin still keep their noise to a few percent.
    FAR_FROM_ORIGIN = 1 << 13

# Squares and sums of anything smaller stay finite in float32.
LARGEST_SAMPLE = 1e15
# The first frame is subtracted, which can double a sample.
cdef float LIMIT = 2 * LARGEST_SAMPLE


class NotFiniteError(ValueError):
    """A sample is NaN, infinite or absurdly large. The arguments are its frame and its channel."""


cdef class SampleBuffer:
    def __init__(self, int channels, Py_ssize_t capacity):
        if not 1 <= channels <= MAX_CHANNELS:
            raise ValueError(f"expected 1 to {MAX_CHANNELS} channels, got {channels}")
        self.channels = channels
        self.capacity = capacity
        # The encoder loads the frame after a pulse, and masks it.
        self._samples = np.zeros((capacity + 1) * channels + LANES, np.float32)
        self._bridged = np.zeros(capacity, np.uint8)
        self._origin_row = np.zeros(ROW_FRAMES * channels, np.float32)
        self.samples = &self._samples[0]

    cdef void restart(self, int64_t frame) noexcept nogil:
        self.start = self.end = frame

    cdef void forget_before(self, int64_t frame) noexcept nogil:
        cdef Py_ssize_t dropped = frame - self.start, kept = self.end - frame
        if dropped <= 0:
            return
        memmove(self.samples, frame_at(self, frame), kept * self.channels * sizeof(float))
        memmove(&self._bridged[0], &self._bridged[dropped], kept)
        self.start = frame

    cdef int append(self, const void* frames, int kind, Py_ssize_t count) except -1 nogil:
        cdef Py_ssize_t used = self.end - self.start
        cdef bint is_finite
        if used + count > self.capacity:
            return refuse_overflow()
        convert(self, frames, kind, count, &is_finite)
        memset(&self._bridged[used], 0, count)
        if self.bridged_until > self.end:
            memset(&self._bridged[used], 1, min(count, self.bridged_until - self.end))
        if not is_finite:
            return refuse_first_bad_sample(self, count)
        self.end += count
        return 0

    cdef float recentre(self, int channel) noexcept nogil:
        """Move a channel's origin to its latest frames if they lie far from it. Returns by how much.

        The origin is at first the first frame, which a converter that has just woken may fill with anything.
        """
        cdef Py_ssize_t frames = self.end - self.start, frame
        cdef float* samples = self.samples + channel
        cdef float low = LIMIT, high = -LIMIT, origin, moved
        if frames < RECENTRING_FRAMES:
            return 0
        for frame in range(frames - RECENTRING_FRAMES, frames):
            low, high = min(low, samples[frame * self.channels]), max(high, samples[frame * self.channels])
        # Equal samples are at a rail or quiet, unless all their digits went on the distance.
        if fabsf(low) <= FAR_FROM_ORIGIN * (high - low if high > low else <float>1):
            return 0
        origin = <float>(self.origin[channel] + low)
        moved = <float>(origin - self.origin[channel])
        self.origin[channel] = origin
        for frame in range(ROW_FRAMES):
            self._origin_row[frame * self.channels + channel] = origin
        for frame in range(frames):
            samples[frame * self.channels] -= moved
        return moved

    cdef void pad(self, Py_ssize_t count) noexcept nogil:
        """Repeat the last frame across a gap that is known to fit, so that what came before stays in reach."""
        cdef float* out = <float*>frame_at(self, self.end)
        cdef Py_ssize_t i
        for i in range(count * self.channels):
            out[i] = out[i - self.channels]
        memset(&self._bridged[self.end - self.start], 0, count)
        self.end += count

    cdef bint any_bridged(self, int64_t start, int64_t end) noexcept nogil:
        if self.bridged_until <= start:
            return False
        return memchr(&self._bridged[start - self.start], 1, end - start) != NULL

    cdef void mean(self, int64_t start, Py_ssize_t count, float* out) noexcept nogil:
        cdef const float* at = frame_at(self, start)
        cdef lanes weight = splat(<float>1 / count)
        cdef int group
        for group in range(groups_of(self.channels)):
            store(out + group * LANES, sum_frames(at + group * LANES, self.channels, count) * weight)


cdef kernel convert(
    SampleBuffer buffer, const void* frames, int kind, Py_ssize_t count, bint* is_finite
) noexcept nogil:
    if kind == INT16:
        is_finite[0] = convert_from(buffer, <const int16_t*>frames, count)
    elif kind == INT32:
        is_finite[0] = convert_from(buffer, <const int32_t*>frames, count)
    elif kind == FLOAT32:
        is_finite[0] = convert_from(buffer, <const float*>frames, count)
    else:
        is_finite[0] = convert_from(buffer, <const double*>frames, count)


cdef inline bint convert_from(SampleBuffer buffer, const sample* source, Py_ssize_t frames) noexcept nogil:
    cdef int channels = buffer.channels, out_of_range = 0
    cdef float* out = <float*>frame_at(buffer, buffer.end)
    cdef float* origin = &buffer._origin_row[0]
    cdef Py_ssize_t left = frames * channels, count, i
    if not buffer.has_origin:
        for i in range(channels):
            buffer.origin[i] = origin[i] = <float>source[i]
        for i in range(channels, ROW_FRAMES * channels):
            origin[i] = origin[i - channels]
        buffer.has_origin = True
    while left > 0:
        count = min(left, ROW_FRAMES * channels)
        for i in range(count):
            if sample is int16_t or sample is float:
                out[i] = <float>source[i] - origin[i]
            else:
                out[i] = <float>(<double>source[i] - origin[i])
            if sample is float or sample is double:
                out_of_range |= not fabsf(out[i]) <= LIMIT
        source += count
        out += count
        left -= count
    return not out_of_range


cdef int refuse_first_bad_sample(SampleBuffer buffer, Py_ssize_t frames) except -1 with gil:
    """The frames before it are kept."""
    cdef float* samples = <float*>frame_at(buffer, buffer.end)
    cdef Py_ssize_t i = 0, good
    while fabsf(samples[i]) <= LIMIT:
        i += 1
    # Spare lanes read just past the end, and must find numbers there.
    good = i // buffer.channels
    memset(samples + good * buffer.channels, 0, (frames - good) * buffer.channels * sizeof(float))
    buffer.end += good
    raise NotFiniteError(buffer.end, i % buffer.channels)


cdef int refuse_overflow() except -1 with gil:
    raise OverflowError("the frames do not fit the buffer")
