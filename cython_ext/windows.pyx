"""Encodes segmented pulses. Each window is one particle, and supplies its own background."""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from cython_ext.encode cimport Segment, Encoder
from cython_ext.sample_buffer cimport SampleBuffer, frame_at, kind_of, sample
from cython_ext.simd cimport MAX_CHANNELS

import numpy as np


def encode_windows(Encoder encoder, const sample[:, ::1] samples, const int64_t[::1] offsets, int smoothing, int sign):
    """Add a row for each `samples[offsets[i]:offsets[i + 1]]`. A `smoothing` of 0 follows its length.

    Frame numbers, in the rows and in a NotFiniteError, count from the start of the window.
    """
    lengths = np.diff(offsets)
    if not len(lengths):
        return
    if samples.shape[1] != encoder.channels:
        raise ValueError(f"expected {encoder.channels} channels, got {samples.shape[1]}")
    if offsets[0] < 0 or lengths.min() < 1 or offsets[len(lengths)] > samples.shape[0]:
        raise ValueError("offsets must rise, within the samples")
    cdef SampleBuffer buffer = SampleBuffer(encoder.channels, lengths.max())
    cdef Py_ssize_t window, frames
    cdef Segment segment
    encoder.reserve(lengths.max())
    segment.sign = sign
    segment.start = segment.flags = 0
    segment.threshold, segment.live_centre = 1, 0
    with nogil:
        for window in range(offsets.shape[0] - 1):
            segment.end = frames = offsets[window + 1] - offsets[window]
            buffer.has_origin = False
            buffer.restart(0)
            buffer.append(&samples[offsets[window], 0], kind_of(&samples[0, 0]), frames)
            find_background(encoder, buffer, &segment)
            encoder.add(buffer, &segment, smoothing or max(1, frames // 32), True)


cdef void find_background(Encoder encoder, SampleBuffer buffer, Segment* segment) noexcept nogil:
    """Take the steadier end of the window, since the pulse may run into either."""
    cdef Py_ssize_t frames = max(1, (segment.end - segment.start) // 10)
    cdef int64_t edge = segment.start
    # Acquisition cards keep some signal from before the trigger, so the start gets the benefit of doubt.
    if 4 * scatter(encoder, buffer, segment.end - frames, frames) < scatter(encoder, buffer, segment.start, frames):
        edge = segment.end - frames
    buffer.mean(edge, frames, segment.level_before)
    buffer.mean(edge, frames, segment.level_after)


cdef double scatter(Encoder encoder, SampleBuffer buffer, int64_t start, Py_ssize_t frames) noexcept nogil:
    """How far these frames stray from their mean. A channel stuck at a rail must not look steady."""
    cdef float mean[MAX_CHANNELS]
    cdef const float* at = frame_at(buffer, start)
    cdef double total = 0, deviation
    cdef Py_ssize_t frame
    cdef int channel
    buffer.mean(start, frames, mean)
    for channel in range(buffer.channels):
        if not encoder.clip_low < mean[channel] + buffer.origin[channel] < encoder.clip_high:
            return INFINITY
        for frame in range(frames):
            deviation = at[frame * buffer.channels + channel] - mean[channel]
            total += deviation * deviation
    return total
