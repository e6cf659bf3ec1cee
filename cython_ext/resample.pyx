"""Resampling by linear interpolation, from reads at uneven times to the instrument's uniform grid.

A position is a time in sample periods, so frame `n` belongs at position `n`. Every frame of the grid is
either interpolated between the reads on each side of it or counted as lost.
"""

from libc.math cimport ceil
from libc.stdint cimport int32_t, int64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from cython_ext.ring cimport Ring

# A frame further than this from any read stands in for a missing read. Nearer, it only corrects jitter.
cdef double BRIDGED_BEYOND = 0.75


cdef inline int32_t nearest(double value) noexcept nogil:
    # Made positive, a cast rounds down, at a fraction of the cost of floor() on baseline x86-64.
    return <int32_t>(<int64_t>(value + 2147483648.5) - 2147483648LL)


cdef class Resampler:
    def __cinit__(self, Ring ring not None, Py_ssize_t max_bridged, Py_ssize_t batch_frames):
        if ring.frame_bytes % sizeof(int32_t) or max_bridged < 0 or batch_frames < 1:
            raise ValueError("expected a ring of int32 frames, and batches of at least one")
        self.ring, self.channels = ring, ring.frame_bytes // sizeof(int32_t)
        self._max_bridged, self._batch_frames = max_bridged, batch_frames
        self._stage = <int32_t*>calloc(batch_frames + 1, ring.frame_bytes)
        if self._stage == NULL:
            raise MemoryError
        self._last = self._stage + batch_frames * self.channels

    def __dealloc__(self):
        free(self._stage)

    cdef void place(self, double position, const int32_t* values) noexcept nogil:
        cdef double before, span = position - self._last_position
        if self._has_last and span <= self._max_bridged + 1.5:
            while self.produced <= position:
                before = self.produced - self._last_position
                self._emit(values, before / span, min(before, span - before) > BRIDGED_BEYOND)
        else:
            self.lose_until(position - 0.5)
            if self.produced <= position:
                self._emit(values, 1, False)
        memcpy(self._last, values, self.ring.frame_bytes)
        self._last_position, self._has_last = position, True

    cdef void lose_until(self, double position) noexcept nogil:
        """Give up on the frames before `position`, except one that the last read was close to."""
        cdef int64_t lost
        if self._has_last and self.produced < min(position, self._last_position + 0.5):
            self._emit(self._last, 0, False)
        self.flush()
        self._has_last = False
        lost = <int64_t>ceil(position) - self.produced
        if lost > 0:
            self.ring.put_gap(lost)
            self.produced += lost

    cdef void flush(self) noexcept nogil:
        cdef Py_ssize_t taken = self.ring.put(<char*>self._stage, self._staged, self._staged_bridged)
        self.bridged += min(taken, self._staged_bridged)
        self._staged = self._staged_bridged = 0

    cdef void _emit(self, const int32_t* values, double weight, bint bridged) noexcept nogil:
        cdef Py_ssize_t channel
        cdef int32_t* frame
        cdef double last
        # The ring can flag only the start of a batch.
        if bridged and self._staged > self._staged_bridged:
            self.flush()
        frame = self._stage + self._staged * self.channels
        for channel in range(self.channels):
            last = self._last[channel]
            frame[channel] = nearest(last + weight * (values[channel] - last))
        self.produced += 1
        self._staged += 1
        self._staged_bridged += bridged
        if self._staged == self._batch_frames:
            self.flush()

    def add(self, double position, const int32_t[::1] values):
        if values.shape[0] != self.channels:
            raise ValueError(f"expected {self.channels} values")
        self.place(position, &values[0])

    def skip_to(self, double position):
        self.lose_until(position)
