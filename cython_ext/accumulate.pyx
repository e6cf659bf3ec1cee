"""One pass over a batch of particles, which adds them to the sums that their interval keeps.

Pulses are added one at a time, so the sums do not depend on how they come in batches.
"""

cimport cython
from libc.stdint cimport int16_t, int32_t

from cython_ext.flags cimport COINCIDENT, GLITCH, REPEATED, SATURATED, TOO_LONG

cdef enum:
    # The lowest label, edge.contracts.particles.EMPTY, has the first row.
    FIRST_LABEL = -3


cdef union Bits:
    float value
    int32_t word


@cython.final
cdef class IntervalAccumulator:
    """Adds into the arrays that it is given.

    `counts`: pulses; the saturated; those too long to be particles, which get no row; the coincident;
    and glitches, which are in no other sum. Repeated pulses are in `histogram` and `areas` alone.
    `spacings`, from each pulse to the one before: how many exceed `reach`, how many exceed twice that, and
    their sum with each cut off at `reach`.
    `histogram`: a row per label, and two bins to each octave of `heights @ weights` over the threshold.
    """

    cdef double[::1] counts, spacings, areas
    cdef double[:, ::1] histogram
    cdef const float[::1] weights
    cdef double reach

    def __init__(self, counts, spacings, histogram, areas, weights, double reach):
        if (len(counts), len(spacings), len(areas)) != (5, 3, len(weights)):
            raise ValueError("the sums' shapes do not agree")
        self.counts, self.spacings, self.histogram = counts, spacings, histogram
        self.areas, self.weights, self.reach = areas, weights, reach

    def add(
        self,
        const float[:, ::1] heights,
        const float[:, ::1] areas,
        const int16_t[::1] labels,
        const unsigned char[::1] flags,
        const float[::1] thresholds,
    ):
        """`thresholds` may be longer than the batch."""
        cdef Py_ssize_t count = heights.shape[0], channels = self.weights.shape[0], pulse, channel, row
        cdef Py_ssize_t pulses = 0, saturated = 0, too_long = 0, coincident = 0, glitches = 0
        cdef Py_ssize_t last_bin = self.histogram.shape[1] - 1
        cdef const float* weights = &self.weights[0]
        cdef double* area_sums = &self.areas[0]
        cdef float height
        cdef Bits square
        if not count == areas.shape[0] == labels.shape[0] == flags.shape[0] <= thresholds.shape[0]:
            raise ValueError("expected areas, a label, flags and a threshold for each pulse")
        if not channels == heights.shape[1] == areas.shape[1]:
            raise ValueError(f"expected {channels} channels")
        for pulse in range(count):
            row = labels[pulse] - FIRST_LABEL
            if not 0 <= row < self.histogram.shape[0]:
                raise ValueError(f"label {labels[pulse]} has no row")
            if flags[pulse] & (GLITCH | REPEATED):
                glitches += not flags[pulse] & REPEATED
            else:
                pulses += 1
                saturated += flags[pulse] & SATURATED != 0
                too_long += flags[pulse] & TOO_LONG != 0
                coincident += flags[pulse] & (COINCIDENT | TOO_LONG) == COINCIDENT
            if flags[pulse] & (GLITCH | TOO_LONG):
                continue
            height = 0
            for channel in range(channels):
                height += heights[pulse, channel] * weights[channel]
                area_sums[channel] += areas[pulse, channel]
            height = max(height / thresholds[pulse], <float>1)
            # The binary exponent of the square counts half octaves.
            square.value = height * height
            self.histogram[row, min((square.word >> 23 & 0xFF) - 127, last_bin)] += 1
        self.counts[0] += pulses
        self.counts[1] += saturated
        self.counts[2] += too_long
        self.counts[3] += coincident
        self.counts[4] += glitches

    def add_spacings(self, const double[::1] times, double previous):
        """Returns the last time, which is `previous` to the next batch."""
        cdef Py_ssize_t pulse, clear = 0, far = 0
        cdef double spacing, reach = self.reach, shaded = self.spacings[2]
        for pulse in range(times.shape[0]):
            spacing = max(times[pulse] - previous, 0.0)
            previous = times[pulse]
            clear += spacing > reach
            far += spacing > 2 * reach
            shaded += min(spacing, reach)
        self.spacings[0] += clear
        self.spacings[1] += far
        self.spacings[2] = shaded
        return previous
