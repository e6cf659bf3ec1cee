"""Robust estimates, by medians and quantiles, of the baseline and noise of a stretch with any number of pulses.

They start the trigger, and rescue it whenever it has seen no quiet tile for a long time. The stretch is divided
into patches of one and a half pulse widths. Usually most patches are empty, and their medians give the answer.
In a crowded stream none is: every patch spans far more than the patches' floors differ, and only those floors
show the baseline.
"""

from libc.math cimport fabsf, sqrtf
from libc.string cimport memset

from cython_ext.sample_buffer cimport trigger_sample
from cython_ext.simd cimport LANES, groups_of, kernel, lane_max, lane_sum, lanes, larger, load, ramp, smaller
from cython_ext.simd cimport splat, where_below
from cython_ext.trigger cimport RING_CELLS, RING_MASK

# The range of one patch of filtered Gaussian noise, and the scatter of its extreme, in sigmas.
cdef float PATCH_RANGE = 3.0
cdef float FLOOR_SCATTER = 0.6
# About three standard errors, for smooth Gaussian noise over a warm-up.
cdef float LEAST_SKEWNESS = 0.5
# Particles that come at random stay well under it.
cdef float MOST_AUTOCORRELATION = 0.7


cdef void estimate_robustly(
    const float* ring, int64_t start, int cells, float width, int polarity, bint may_crowd, RobustEstimate* found
) noexcept nogil:
    examine(ring, start, cells, width, polarity, may_crowd, found)


cdef kernel examine(
    const float* ring, int64_t start, int cells, float width, int polarity, bint may_crowd, RobustEstimate* found
) noexcept nogil:
    cdef int patch_cells = min(<int>(1.5 * width + 0.5), cells)
    cdef int patches = min(cells // patch_cells, MAX_PATCHES)
    cdef float means[MAX_PATCHES]
    cdef float ranges[MAX_PATCHES]
    # Row 0 is for positive pulses; row 1 is for negative ones, and is negated.
    cdef float floors[2][MAX_PATCHES]
    cdef lanes value, low, high, total
    cdef float middle, lean, usual_range, scatter
    cdef int whole = patch_cells // LANES, patch, i, side
    for patch in range(patches):
        # The last vector ends with the patch, so it may overlap the one before.
        low = high = load(ring + ((start + (patch + 1) * patch_cells - LANES) & RING_MASK))
        total = where_below(low, splat(whole * LANES - patch_cells + LANES - 1), ramp())
        for i in range(whole):
            value = load(ring + ((start + patch * patch_cells + i * LANES) & RING_MASK))
            low, high, total = smaller(low, value), larger(high, value), total + value
        means[patch] = lane_sum(total) / patch_cells
        floors[0][patch], floors[1][patch] = -lane_max(-low), -lane_max(high)
        ranges[patch] = -floors[1][patch] - floors[0][patch]

    usual_range = quantile(ranges, patches, 0.5)
    # Pulses keep a signal near its floor for most of the time. Interference is as much up as down.
    middle = (quantile(floors[0], patches, 0.35) - quantile(floors[1], patches, 0.35)) / 2
    total = splat(0)
    for i in range(groups_of(cells)):
        value = load(ring + ((start + i * LANES) & RING_MASK))
        total += where_below(where_below(splat(1), value, splat(middle)), ramp(), splat(cells - i * LANES))
    lean = lane_sum(total) / cells - <float>0.5
    if polarity == 0:
        polarity = 1 if lean > 0 else -1
    side = polarity < 0
    scatter = quantile(floors[side], patches, 0.4) - quantile(floors[side], patches, 0.1)
    if may_crowd and patches >= 4 and usual_range > 12 * scatter and lean * polarity > 0.035:
        found.crowded = polarity
        found.sigma = scatter / FLOOR_SCATTER
        find_valleys(ring, start, patch_cells, floors[side], patches, found)
        return

    found.crowded = 0
    found.level = quantile(means, patches, 0.5)
    scatter = polarity * (found.level - quantile(means, patches, 0.5 - 0.34 * polarity))
    found.sigma = max(usual_range / PATCH_RANGE, scatter)
    found.spans = 1
    found.span_cells = patch_cells
    for patch in range(patches):
        if means[patch] == found.level:
            found.span_start[0] = start + patch * patch_cells


cdef void find_valleys(
    const float* ring, int64_t start, int patch_cells, const float* floors, int patches, RobustEstimate* found
) noexcept nogil:
    cdef int64_t cell
    cdef int patch
    found.level = quantile(floors, patches, 0.1) * found.crowded
    found.spans = patches
    found.span_cells = 1
    for patch in range(patches):
        cell = start + patch * patch_cells
        while ring[cell & RING_MASK] * found.crowded != floors[patch]:
            cell += 1
        found.span_start[patch] = cell


cdef float quantile(const float* values, int count, float share) noexcept nogil:
    """One of at most MAX_PATCHES values. Counting ranks has no branches, so for so few it beats sorting."""
    cdef int rank = <int>(share * (count - 1) + 0.5), below, i, j
    cdef float best = -3e38
    for i in range(count):
        below = 0
        for j in range(count):
            below += values[j] < values[i]
        best = max(best, values[i] if below <= rank else best)
    return best


cdef bint holds_pulses(const float* ring, int64_t start, int cells, float width, float threshold) noexcept nogil:
    """Whether what stays under the threshold is one-sided, unlike noise, and does not repeat, unlike ripple."""
    cdef float values[RING_CELLS + LANES]
    cdef float count = 1e-9, total = 0, squares = 1e-9, cubes = 0, value
    cdef int i, lag
    memset(values, 0, sizeof(values))
    for i in range(cells):
        value = ring[(start + i) & RING_MASK] / threshold
        if fabsf(value) < 1:
            count += 1
            total += value
    for i in range(cells):
        value = ring[(start + i) & RING_MASK] / threshold
        if fabsf(value) < 1:
            value = values[i] = value - total / count
            squares += value * value
            cubes += value * value * value
    if fabsf(cubes) * sqrtf(count) < LEAST_SKEWNESS * squares * sqrtf(squares):
        return False
    for lag in range(<int>width, cells // 2):
        if dot(values, values + lag, cells - lag) * cells > MOST_AUTOCORRELATION * squares * (cells - lag):
            return False
    return True


cdef inline float dot(const float* first, const float* second, int count) noexcept nogil:
    """One of the two has zeros up to a whole vector."""
    cdef lanes total = splat(0)
    cdef int group
    for group in range(groups_of(count)):
        total += load(first + group * LANES) * load(second + group * LANES)
    return lane_sum(total)


cdef float sample_variance(SampleBuffer buffer, int64_t start, int64_t end) noexcept nogil:
    """Of the unfiltered trigger signal's noise, taken as white. Third differences remove a pulse's shape."""
    cdef float squares = 0, outer, inner
    cdef int64_t frame
    for frame in range(start, end - 3):
        outer = trigger_sample(buffer, frame + 3) - trigger_sample(buffer, frame)
        inner = trigger_sample(buffer, frame + 2) - trigger_sample(buffer, frame + 1)
        squares += (outer - 3 * inner) * (outer - 3 * inner)
    return squares / (20 * (end - 3 - start))
