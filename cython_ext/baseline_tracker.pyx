"""Decides when to update the baseline and the noise: from each quiet tile or, lacking those, by a robust estimate."""

cimport cython
from libc.math cimport sqrtf
from libc.string cimport memcpy

from cython_ext.baseline cimport MAX_STATES, predict
from cython_ext.lowpass cimport means_before, start_of
from cython_ext.mains_lock cimport forget_excursions, observe_excursion
from cython_ext.noise cimport NOISE_MEMORY_TILES, Noise, assume, observe, observe_skew
from cython_ext.resolution cimport measure_resolution, resolution_floor
from cython_ext.robust_baseline cimport RobustEstimate, estimate_robustly, holds_pulses, sample_variance
from cython_ext.simd cimport LANES, lanes, larger, load, smaller, splat, store
from cython_ext.trigger cimport MAX_TILE_CELLS, RING_MASK

cdef enum:
    FLAT_WIDTHS = 2
    # Held beyond what a robust estimate or a pulse needs, for the foot of the next pulse.
    SPARE_WIDTHS = 4
    LARGEST_NOISE_STEP = 10
    OPENING_TILES = 6
    AUDIT_WIDTHS = 64
    SKEW_CHECK_MASK = 31
    # Filtered noise this many times what the samples' own scatter implies may be pulses, taken for noise.
    SUSPECT_COLOUR = 4
    EXCURSION_MEMORY_S = 1


@cython.final
cdef class BaselineTracker:
    def __init__(self, LowPass lowpass, Trigger trigger):
        self.lowpass, self.trigger = lowpass, trigger
        self.buffer, self.baseline = lowpass.buffer, lowpass.baseline
        self.look_back_frames = <int64_t>((ESTIMATE_WIDTHS + SPARE_WIDTHS) * lowpass.width * lowpass.cell_frames)

    cdef void estimate_opening(self, int64_t start, int64_t end, int64_t padded) noexcept nogil:
        """A first resolution, baseline and noise, from all that is held. `padded` of its frames only fill gaps."""
        cdef Noise* noise = &self.trigger.noise
        cdef RobustEstimate found
        cdef float white
        measure_resolution(&self.resolution, self.buffer, start, end, padded)
        noise.resolution_floor = resolution_floor(&self.resolution, 0, self.lowpass.smoothed_frames)
        noise.skew_tiles, noise.largest_count = 0, 3e38
        # A pulse of a few cells is as rough as a count, and must not be taken for one.
        if self.resolution.is_counted or self.lowpass.taps <= 2:
            noise.largest_count = max(self.resolution.step, self.resolution.least_step) / self.lowpass.cell_frames
        estimate_since(self, self.first_held_cell, &found)
        if found.crowded:
            # Valleys differ by their neighbours' tails as well, so the samples' own scatter sets a limit.
            white = white_noise(self, &found)
            assume(noise, max(white, min(found.sigma, 3 * white)))
            self.trigger.polarity = found.crowded
        else:
            assume(noise, found.sigma)
            self.baseline.relearn_tones()
        shift_to(self, &found)
        memcpy(self.opening_level, self.baseline.state[0], sizeof(self.opening_level))

    cdef void return_to_opening(self, int64_t frame) noexcept nogil:
        """Go back to the start of the stretch, keeping the hum and the noise learnt from it."""
        self.baseline.set_level(frame, self.opening_level)
        self.first_held_cell = self.lowpass.cell
        self.tiles_until_opening = OPENING_TILES
        self.cells_since_update = 0
        # The same tiles are about to be seen again, and must not pass for more evidence.
        self.trigger.noise.skew_tiles = min(self.trigger.noise.skew_tiles, <float>ESTIMATE_WIDTHS)
        forget_excursions(&self.mains_lock)

    cdef void move_origin(self, int channel, float moved) noexcept nogil:
        """The buffer's samples of this channel have been lowered by so much."""
        cdef float* level = self.baseline.state[0]
        level[channel] -= moved
        self.opening_level[channel] -= moved
        self.lowpass.move_origin(channel, moved)

    cdef void follow(self) noexcept nogil:
        """Call after each tile."""
        cdef int tile_cells = self.lowpass.tile_cells
        if self.resolution.is_counted:
            self.trigger.noise.resolution_floor = resolution_floor(
                &self.resolution, self.lowpass.expected - self.resolution.zero, self.lowpass.smoothed_frames
            )
        self.cells_since_update = min(self.cells_since_update + tile_cells, RING_MASK)
        # The tile after a quiet one must be quiet too, or the first may hold the foot of a pulse.
        if self.trigger.cell - 1 - self.trigger.last_active >= 2 * tile_cells:
            learn_tile(self)
        elif self.trigger.settling and step_to_flat_signal(self):
            pass
        elif self.cells_since_update >= ESTIMATE_WIDTHS * self.lowpass.width:
            estimate_again(self)

    cdef bint is_white(self) noexcept nogil:
        """Whether the samples' own scatter confirms the noise."""
        return sqrtf(self.trigger.noise.variance) < 2 * recent_white_noise(self)

    cdef bint takes_pulses_for_noise(self) noexcept nogil:
        """Call after a round of the warm-up."""
        cdef int64_t first = max(self.first_held_cell, self.trigger.cell - RING_MASK + LANES)
        cdef float threshold = self.trigger.threshold_sigma * self.trigger.noise.sigma
        return is_coloured(self) and holds_pulses(
            self.trigger.residuals, first, self.trigger.cell - first, self.lowpass.width, threshold
        )

    cdef bint is_suspect(self) noexcept nogil:
        """Whether to warm up again. A threshold once pushed above a busy stream's pulses is held up by them."""
        cdef float sigma = self.trigger.noise.sigma
        if self.mains_lock.is_found:
            return True
        if self.lowpass.cell - self.audited_cell < AUDIT_WIDTHS * self.lowpass.width:
            return False
        self.audited_cell = self.lowpass.cell
        if sigma < 2 * self.confirmed_sigma and self.confirmed_sigma < 2 * sigma:
            return False
        if not is_coloured(self):
            self.confirmed_sigma = sigma
            return False
        self.suspect_sigma = sigma
        return True

    cdef void confirm_if_unchanged(self) noexcept nogil:
        """Call after a warm-up. Noise that it finds again is real, however smooth."""
        cdef float sigma = self.trigger.noise.sigma
        cdef bint is_unchanged = sigma < 1.5 * self.suspect_sigma and self.suspect_sigma < 1.5 * sigma
        self.confirmed_sigma = sigma if is_unchanged else 0
        self.suspect_sigma = 0
        self.audited_cell = self.lowpass.cell

    cdef int64_t frames_needed(self) noexcept nogil:
        """How far behind the filter the buffer must reach."""
        cdef int64_t cell = self.lowpass.cell - self.cells_since_update, frames = 0
        if self.trigger.sign != 0:
            cell = min(cell, self.trigger.earliest)
        cell = max(cell, self.first_held_cell)
        if cell < self.lowpass.cell:
            frames = self.lowpass.cursor - start_of(self.lowpass, cell)
        frames += <int64_t>(SPARE_WIDTHS * self.lowpass.width) * self.lowpass.cell_frames
        return min(frames, self.look_back_frames)


cdef bint is_coloured(BaselineTracker self) noexcept nogil:
    return sqrtf(self.trigger.noise.variance) > SUSPECT_COLOUR * recent_white_noise(self)


cdef inline void learn_tile(BaselineTracker self) noexcept nogil:
    cdef float means[MAX_CHANNELS]
    cdef int cells = self.lowpass.tile_cells, frames = self.lowpass.tile_frames, i
    cdef int64_t start = self.lowpass.cursor - 2 * frames, first = self.trigger.cell - 2 * cells
    cdef Noise* noise = &self.trigger.noise
    cdef int sampled = max(cells, 4)
    cdef float unsmoothed[MAX_TILE_CELLS]
    cdef float squares = 0, value
    for i in range(cells):
        value = self.trigger.residuals[(first + i) & RING_MASK]
        squares += value * value
    # Noise that has long been symmetric is looked at less often.
    if noise.skew_allowance or noise.skew_tiles < NOISE_MEMORY_TILES or first & SKEW_CHECK_MASK < cells:
        for i in range(sampled):
            unsmoothed[i] = self.lowpass.unsmoothed[(first + cells - sampled + i) & RING_MASK]
        observe_skew(noise, unsmoothed, sampled, self.lowpass.taps, self.trigger.threshold_sigma)
    observe(noise, squares / cells)
    if self.baseline.tones and self.cells_since_update > cells:
        note_excursion(self, start - (self.cells_since_update - cells) * self.lowpass.cell_frames, start)
    if self.lowpass.groups == self.baseline.groups:
        self.baseline.learn(start + frames // 2, means_before(self.lowpass))
    else:
        self.buffer.mean(start, frames, means)
        self.baseline.learn(start + frames // 2, means)
    self.cells_since_update = 0
    if self.tiles_until_opening:
        self.tiles_until_opening -= 1
        if not self.tiles_until_opening:
            memcpy(self.opening_level, self.baseline.state[0], sizeof(self.opening_level))


cdef void note_excursion(BaselineTracker self, int64_t start, int64_t end) noexcept nogil:
    cdef float before[MAX_STATES]
    cdef float after[MAX_STATES]
    cdef float elapsed_s = max(end - self.last_excursion_end, 0) * self.baseline.frame_s
    # What follows a gap keeps time with the gaps.
    if start <= self.lowpass.first_frame:
        return
    self.last_excursion_end = end
    self.baseline.tones_at(start, before)
    self.baseline.tones_at(end, after)
    observe_excursion(&self.mains_lock, before, after, self.baseline.states, max(1 - elapsed_s / EXCURSION_MEMORY_S, 0))


cdef bint step_to_flat_signal(BaselineTracker self) noexcept nogil:
    """After too long a pulse, take a signal that has stopped moving for the new background."""
    cdef RobustEstimate flat
    cdef float low = 3e38, high = -3e38, value
    cdef int64_t cell
    flat.crowded = 0
    flat.span_cells = <int>(FLAT_WIDTHS * self.lowpass.width)
    flat.span_start[0] = self.trigger.cell - flat.span_cells
    for cell in range(flat.span_start[0], self.trigger.cell):
        value = self.trigger.residuals[cell & RING_MASK]
        low = min(low, value)
        high = max(high, value)
    if high - low > 5 * self.trigger.noise.sigma:
        return False
    shift_to(self, &flat)
    self.trigger.settle()
    return True


cdef void estimate_again(BaselineTracker self) noexcept nogil:
    cdef RobustEstimate found
    cdef float sigma = self.trigger.noise.sigma
    cdef int64_t now = self.lowpass.cell, oldest_frame = self.lowpass.cursor - self.look_back_frames
    cdef int64_t first = max(now - <int64_t>(ESTIMATE_WIDTHS * self.lowpass.width), self.first_held_cell)
    while first < now and start_of(self.lowpass, first) < oldest_frame:
        first += 1
    if now - first < SHORTEST_ESTIMATE_WIDTHS * self.lowpass.width:
        return
    estimate_since(self, first, &found)
    self.cells_since_update = 0
    if not found.crowded and found.sigma > LARGEST_NOISE_STEP * max(sigma, recent_white_noise(self)):
        # Far more likely a bubble, after which the old background holds. Real noise will persist.
        assume(&self.trigger.noise, LARGEST_NOISE_STEP * sigma)
        return
    if not found.crowded and found.sigma > 1.5 * sigma:
        assume(&self.trigger.noise, found.sigma)
        self.baseline.relearn_tones()
    shift_to(self, &found)
    if found.crowded:
        # A crowd tends to last, and estimating from all of it would cost as much as the trigger.
        self.cells_since_update = -<int>(ESTIMATE_WIDTHS * self.lowpass.width)
    if self.trigger.settling:
        self.trigger.settle()


cdef inline void estimate_since(BaselineTracker self, int64_t first, RobustEstimate* found) noexcept nogil:
    cdef int cells = self.lowpass.cell - first
    # Sparse counts lie on a floor as a crowd of pulses does.
    cdef bint may_crowd = self.resolution.has_noise or not self.resolution.step
    estimate_robustly(self.trigger.residuals, first, cells, self.lowpass.width, self.trigger.polarity, may_crowd, found)


cdef void shift_to(BaselineTracker self, const RobustEstimate* found) noexcept nogil:
    cdef float offset[MAX_CHANNELS]
    cdef int channel
    if found.crowded:
        deepest_offset(self, found, offset)
    else:
        offset_over(self, found.span_start[0], found.span_cells, offset)
    for channel in range(0 if found.crowded else self.buffer.channels):
        self.step += offset[channel] * self.buffer.weights[channel]
    self.baseline.shift(self.lowpass.cursor, offset)
    self.lowpass.refresh_background()
    self.cells_since_update = 0


cdef void deepest_offset(BaselineTracker self, const RobustEstimate* found, float* offset) noexcept nogil:
    """Each channel's two deepest valleys. They hold the least of their neighbours' tails, in that channel."""
    cdef lanes lowest[MAX_CHANNELS]
    cdef lanes second[MAX_CHANNELS]
    cdef lanes sign = splat(found.crowded), value
    cdef int span, group
    for group in range(self.baseline.groups):
        lowest[group] = second[group] = splat(3e38)
    for span in range(found.spans):
        offset_over(self, found.span_start[span], 1, offset)
        for group in range(self.baseline.groups):
            value = load(offset + group * LANES) * sign
            second[group] = smaller(second[group], larger(lowest[group], value))
            lowest[group] = smaller(lowest[group], value)
    for group in range(self.baseline.groups):
        store(offset + group * LANES, (lowest[group] + second[group]) * sign * splat(0.5))


cdef void offset_over(BaselineTracker self, int64_t first, int cells, float* offset) noexcept nogil:
    """How far each channel lies from its supposed background, on average over these cells."""
    cdef float means[MAX_CHANNELS]
    cdef float levels[MAX_CHANNELS]
    cdef int frames = self.lowpass.cell_frames, i, lane
    cdef lanes weight = splat(<float>1 / cells)
    cdef int64_t cell, start
    for i in range(self.baseline.groups):
        store(offset + i * LANES, splat(0))
    for cell in range(first, first + cells):
        start = start_of(self.lowpass, cell)
        self.buffer.mean(start, frames, means)
        predict(self.baseline, start + frames // 2, self.baseline.groups, levels)
        for i in range(self.baseline.groups):
            lane = i * LANES
            store(offset + lane, load(offset + lane) + (load(means + lane) - load(levels + lane)) * weight)


cdef float recent_white_noise(BaselineTracker self) noexcept nogil:
    """The filtered sigma that the samples imply, in the calmest of a few stretches of the last three widths."""
    cdef int64_t reach = <int64_t>(3 * self.lowpass.width) * self.lowpass.cell_frames, end = self.lowpass.cursor
    cdef int64_t earliest = max(end - reach, self.lowpass.first_frame), frames = min(end - earliest, 40), start
    cdef float variance = 3e38
    cdef int stretch
    if frames < 8:
        return self.trigger.noise.sigma
    for stretch in range(4):
        start = earliest + (end - frames - earliest) * stretch // 3
        variance = min(variance, sample_variance(self.buffer, start, start + frames))
    return sqrtf(variance / self.lowpass.smoothed_frames)


cdef float white_noise(BaselineTracker self, const RobustEstimate* found) noexcept nogil:
    """The filtered sigma that the samples in the deepest valleys imply."""
    cdef int frames = max(self.lowpass.cell_frames, 4) + 3, span, valleys = 0
    cdef int64_t start
    cdef float variance = 0
    for span in range(found.spans):
        if (self.trigger.residuals[found.span_start[span] & RING_MASK] - found.level) * found.crowded > 0:
            continue
        valleys += 1
        start = min(start_of(self.lowpass, found.span_start[span]) - 2, self.lowpass.cursor - frames)
        start = max(start, self.buffer.start)
        variance += sample_variance(self.buffer, start, start + frames)
    return sqrtf(variance / (valleys * self.lowpass.smoothed_frames))
