# Pile-up detection by pulse shape: running statistics of the width, skewness and kurtosis of single pulses,
# against which an overlap that is too close to split stands out.

from libc.math cimport fabsf, sqrtf

from cython_ext.flags cimport COINCIDENT, WIDE

cdef enum:
    MEMORY_PULSES = 100


cdef struct RunningStat:
    float usual, scatter


cdef struct PulseShapeStats:
    int pulses
    # Running median and lower quartile of the pulses' standard deviations in time.
    float usual_sigma, narrow_sigma
    RunningStat skewness, kurtosis


cdef inline void expect_gaussians(PulseShapeStats* shapes, float width) noexcept nogil:
    shapes.usual_sigma, shapes.narrow_sigma = width / 6, width / 8
    # Below 3, because the lowest tenth of a pulse is left out of its moments.
    shapes.kurtosis.usual = 2.4


cdef inline bint is_outlier(const RunningStat* stat, float value) noexcept nogil:
    return fabsf(value - stat.usual) > 3 * stat.scatter + <float>0.03


cdef inline void update_stat(RunningStat* stat, float value, float step) noexcept nogil:
    stat.scatter += step * (fabsf(value - stat.usual) - stat.scatter)
    stat.usual += step * (value - stat.usual)


cdef inline int pileup_flags(PulseShapeStats* shapes, float second, float third, float fourth) noexcept nogil:
    """Flags for a pulse with these central moments. A long particle is wide; two are misshapen as well."""
    cdef float step = <float>1 / min(8 + shapes.pulses, MEMORY_PULSES)
    cdef float variance = max(second, <float>0.01), sigma = sqrtf(variance)
    cdef float skewness = third / (variance * sigma), kurtosis = fourth / (variance * variance)
    # Overlaps only ever widen a pulse, so the narrow side shows how much single particles vary.
    cdef float ratio = shapes.usual_sigma / shapes.narrow_sigma
    cdef bint is_wide = sigma > shapes.usual_sigma * max(ratio * ratio * ratio * ratio, <float>1.12)
    shapes.usual_sigma *= 1 + step * ((sigma > shapes.usual_sigma) - <float>0.5) * 2
    shapes.narrow_sigma *= 1 + step * ((sigma > shapes.narrow_sigma) - <float>0.75) * 2
    shapes.usual_sigma = max(shapes.usual_sigma, <float>0.1)
    shapes.narrow_sigma = min(max(shapes.narrow_sigma, <float>0.1), shapes.usual_sigma)
    shapes.pulses = min(shapes.pulses + 1, MEMORY_PULSES)
    if is_wide:
        return COINCIDENT if is_outlier(&shapes.skewness, skewness) or is_outlier(&shapes.kurtosis, kurtosis) else WIDE
    update_stat(&shapes.skewness, skewness, step)
    update_stat(&shapes.kurtosis, kurtosis, step)
    return 0
