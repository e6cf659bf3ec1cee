from libc.stdint cimport int32_t, int64_t

from cython_ext.ring cimport Ring


cdef class Resampler:
    cdef readonly Ring ring
    cdef readonly Py_ssize_t channels
    cdef readonly int64_t produced, bridged
    cdef Py_ssize_t _max_bridged, _batch_frames, _staged, _staged_bridged
    cdef int32_t* _stage
    cdef int32_t* _last
    cdef double _last_position
    cdef bint _has_last

    cdef void place(self, double position, const int32_t* values) noexcept nogil
    cdef void lose_until(self, double position) noexcept nogil
    cdef void flush(self) noexcept nogil
    cdef void _emit(self, const int32_t* values, double weight, bint bridged) noexcept nogil
