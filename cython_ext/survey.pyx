"""Background and noise of a stretch about which nothing is known, however many pulses it holds.

This starts the trigger off, and rescues it whenever it has seen no quiet tile for a long time. The
stretch is cut into patches of one and a half pulse widths. Usually most patches are empty, and their
medians give the answer. In a crowded stream none is: every patch spans far more than
the patches' floors differ, and only those floors show the background.
"""

from libc.math cimport fabsf

from cython_ext.history cimport trigger_sample
from cython_ext.lanes cimport kernel
from cython_ext.trigger cimport RING_MASK

# The range of one patch of filtered Gaussian noise, and the scatter of its extreme, in sigmas.
cdef float PATCH_RANGE = 3.0
cdef float FLOOR_SCATTER = 0.6


cdef void take_survey(
    const float* ring, int64_t start, int cells, float width, int polarity, bint may_crowd, Survey* survey
) noexcept nogil:
    examine(ring, start, cells, width, polarity, may_crowd, survey)


cdef kernel examine(
    const float* ring, int64_t start, int cells, float width, int polarity, bint may_crowd, Survey* survey
) noexcept nogil:
    cdef int patch_cells = min(<int>(1.5 * width + 0.5), cells)
    cdef int patches = min(cells // patch_cells, MAX_PATCHES)
    cdef float means[MAX_PATCHES]
    cdef float ranges[MAX_PATCHES]
    # Row 0 is for positive pulses; row 1 is for negative ones, and is negated.
    cdef float floors[2][MAX_PATCHES]
    cdef float value, low, high, total, middle, lean, usual_range, scatter
    cdef int patch, i, side, below = 0
    for patch in range(patches):
        low = high = total = ring[(start + patch * patch_cells) & RING_MASK]
        for i in range(1, patch_cells):
            value = ring[(start + patch * patch_cells + i) & RING_MASK]
            low = min(low, value)
            high = max(high, value)
            total += value
        means[patch] = total / patch_cells
        ranges[patch] = high - low
        floors[0][patch] = low
        floors[1][patch] = -high

    usual_range = quantile(ranges, patches, 0.5)
    # Pulses keep a signal near its floor for most of the time. Interference is as much up as down.
    middle = (quantile(floors[0], patches, 0.35) - quantile(floors[1], patches, 0.35)) / 2
    for i in range(cells):
        below += ring[(start + i) & RING_MASK] < middle
    lean = <float>below / cells - <float>0.5
    if polarity == 0:
        polarity = 1 if lean > 0 else -1
    side = polarity < 0
    scatter = quantile(floors[side], patches, 0.4) - quantile(floors[side], patches, 0.1)
    if may_crowd and patches >= 4 and usual_range > 12 * scatter and lean * polarity > 0.035:
        survey.crowded = polarity
        survey.sigma = scatter / FLOOR_SCATTER
        find_valleys(ring, start, patch_cells, floors[side], patches, survey)
        return

    survey.crowded = 0
    survey.level = quantile(means, patches, 0.5)
    scatter = polarity * (survey.level - quantile(means, patches, 0.5 - 0.34 * polarity))
    survey.sigma = max(usual_range / PATCH_RANGE, scatter)
    survey.spans = 1
    survey.span_cells = patch_cells
    for patch in range(patches):
        if means[patch] == survey.level:
            survey.span_start[0] = start + patch * patch_cells


cdef void find_valleys(
    const float* ring, int64_t start, int patch_cells, const float* floors, int patches, Survey* survey
) noexcept nogil:
    cdef int64_t cell
    cdef int patch
    survey.level = quantile(floors, patches, 0.1) * survey.crowded
    survey.spans = patches
    survey.span_cells = 1
    for patch in range(patches):
        cell = start + patch * patch_cells
        while ring[cell & RING_MASK] * survey.crowded != floors[patch]:
            cell += 1
        survey.span_start[patch] = cell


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


cdef float sample_variance(History history, const float* weights, int64_t start, int64_t end) noexcept nogil:
    """Of the unfiltered trigger signal's noise, taken as white. Third differences remove a pulse's shape."""
    cdef float squares = 0, outer, inner
    cdef int64_t frame
    for frame in range(start, end - 3):
        outer = trigger_sample(history, weights, frame + 3) - trigger_sample(history, weights, frame)
        inner = trigger_sample(history, weights, frame + 2) - trigger_sample(history, weights, frame + 1)
        squares += (outer - 3 * inner) * (outer - 3 * inner)
    return squares / (20 * (end - 3 - start))


cdef Grain grain_of(
    History history, const float* weights, int64_t start, int64_t end, int64_t padded, float least_step
) noexcept nogil:
    """`padded` of these frames only fill gaps."""
    cdef Grain grain
    cdef float smallest_flicker = 0, step, last_step = 0, value
    cdef double origin = 0
    cdef int64_t frame, repeats = 0, zeros = 0, negatives = 0, frames = end - start - padded
    cdef int channel
    for channel in range(history.channels):
        origin += history.origin[channel] * weights[channel]
    for frame in range(start + 1, end):
        value = trigger_sample(history, weights, frame)
        step = value - trigger_sample(history, weights, frame - 1)
        repeats += step == 0
        # Only the last stretch, as a quiet level may have drifted away from zero.
        zeros += frame >= end - frames // 4 and value + origin == 0
        negatives += value + origin < 0
        if step != 0 and step == -last_step and (smallest_flicker == 0 or fabsf(step) < smallest_flicker):
            smallest_flicker = fabsf(step)
        last_step = step
    grain.is_noisy = 2 * (repeats - padded) <= frames
    grain.step = 0 if grain.is_noisy else max(smallest_flicker, least_step)
    grain.is_counted = 2 * zeros > frames // 4 and not negatives
    grain.zero = -origin
    return grain
