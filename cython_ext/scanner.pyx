"""The streaming front end: samples in, one encoded row per pulse out.

    history -> lowpass -> trigger -> encode, with background following behind the trigger

Work advances in tiles of half a pulse, counted from the start of the stream or the last gap, so the
result does not depend on how the stream is cut into blocks.
"""

cimport cython
from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_FORMAT, PyBuffer_Release, PyObject_GetBuffer
from libc.math cimport fabsf, sqrtf
from libc.stdint cimport int64_t

from cython_ext.background cimport SHORTEST_SURVEY_WIDTHS, SURVEY_WIDTHS, Background
from cython_ext.baseline cimport Baseline, predict
from cython_ext.dead_time cimport DeadTime
from cython_ext.encode cimport Cut, Encoder
from cython_ext.flags cimport GLITCH, REPEATED, TOO_LONG
from cython_ext.history cimport INT16, INT32, History, frame_at, kind_named, trigger_sample
from cython_ext.keeper cimport Holder, Keeper
from cython_ext.lowpass cimport LowPass, frame_of
from cython_ext.noise cimport NOISE_MEMORY_TILES, RECENT_TILES, Noise, assume, refresh
from cython_ext.probe cimport measure_noise, roughness
from cython_ext.survey cimport Grain, grain_of
from cython_ext.trigger cimport RING_CELLS, RING_MASK, Pulse, Trigger

import numpy as np

cdef enum:
    # Converted at a time: few enough to stay in the first-level cache until they are used.
    CHUNK_SAMPLES = 4096
    WARM_UP_WIDTHS = 96
    WARM_UP_GAPS = 256
    # The history reaches across a short gap. After a stale one the background is measured anew.
    SHORT_GAP_WIDTHS = 16
    STALE_GAP_WIDTHS = 500
    # It is also measured anew after a dead stretch of this length.
    STALE_DEAD_WIDTHS = 64
    # White noise that has risen for this long, as with daylight, is no disturbance to wait out.
    WHITE_NOISE_WIDTHS = 128

cdef enum Pass:
    MAPPING, REHEARSING, RECORDING


@cython.final
cdef class Scanner:
    cdef Encoder encoder
    cdef History history
    cdef Baseline baseline
    cdef LowPass lowpass
    cdef Trigger trigger
    cdef Background background
    cdef readonly DeadTime dead_time
    cdef Grain grain
    cdef float least_peak
    # Hears of each step in the background: its live frame, and its counts in the pulses' direction.
    cdef object on_step
    cdef int chunk_frames, tile_frames
    cdef double width_frames

    cdef Pass stage
    # While this is positive, frames and gaps are collected for a warm-up rather than scanned.
    cdef int64_t frames_to_learn_from, warm_up_frames
    cdef bint ever_warmed_up, may_be_silent
    cdef int64_t follows_gap_at
    cdef int gaps
    cdef int64_t gap_start[WARM_UP_GAPS]
    cdef int64_t gap_end[WARM_UP_GAPS]

    cdef Keeper keeper
    cdef Holder holder
    # Per row of the encoder's batch: the threshold that its pulse crossed, in counts, and its live frame.
    cdef readonly object thresholds, live_centres
    cdef float[::1] _thresholds
    cdef double[::1] _live_centres

    def __init__(
        self,
        Encoder encoder,
        double sample_rate_hz,
        double width_frames,
        int polarity,
        double threshold_sigma,
        double release_sigma,
        double too_long_widths,
        double least_peak,
        on_step,
    ):
        if not 4 <= round(width_frames) <= 1e6 or not 2 <= too_long_widths <= 24:
            raise ValueError("expected a pulse of 4 to 1e6 frames, and a limit of 2 to 24 widths")
        self.encoder = encoder
        self.width_frames = width_frames
        self.chunk_frames = max(1, CHUNK_SAMPLES // encoder.channels)
        self.warm_up_frames = <int64_t>(WARM_UP_WIDTHS * width_frames)
        self.history = History(encoder.channels, self.warm_up_frames + 2 * self.chunk_frames)
        self.lowpass = LowPass(self.history, encoder.weights, sample_rate_hz, width_frames)
        self.baseline = self.lowpass.baseline
        self.tile_frames = self.lowpass.tile_cells * self.lowpass.cell_frames
        self.trigger = Trigger(self.lowpass.width, polarity, threshold_sigma, release_sigma, too_long_widths)
        self.background = Background(self.lowpass, self.trigger)
        self.dead_time = DeadTime(self.lowpass, self.trigger, encoder, sample_rate_hz)
        encoder.reserve(self.background.look_back_frames)
        self._thresholds = self.thresholds = np.zeros(encoder.capacity, np.float32)
        self._live_centres = self.live_centres = np.zeros(encoder.capacity)
        self.least_peak, self.on_step = least_peak, on_step
        self.stage = RECORDING
        self.may_be_silent = True
        self.frames_to_learn_from = <int64_t>(SURVEY_WIDTHS * width_frames)

    @property
    def position(self):
        """The number of the next frame, counting lost ones."""
        return self.history.end

    @property
    def noise_counts(self):
        """The sigma of the filtered trigger signal."""
        return self.trigger.noise.sigma

    @property
    def least_noise_counts(self):
        """What `noise_counts` is when the signal has no noise that can be measured."""
        return max(self.trigger.noise.resolution_floor, self.trigger.noise.rounding_floor)

    @property
    def polarity(self):
        return self.trigger.polarity

    @property
    def reversals(self):
        return self.trigger.reversals

    @property
    def usual_shape(self):
        """The skewness and kurtosis of recent pulses."""
        return self.trigger.habit.skewness.usual, self.trigger.habit.kurtosis.usual

    def recent_cells(self):
        """The latest of the trigger's signal less its background: smoothed, and before that."""
        cdef int count = min(self.lowpass.cell, RING_CELLS // 2), i
        cells = np.empty((2, count), np.float32)
        cdef float[:, ::1] out = cells
        for i in range(count):
            out[0, i] = self.trigger.residuals[(self.lowpass.cell - count + i) & RING_MASK]
            out[1, i] = self.lowpass.unsmoothed[(self.lowpass.cell - count + i) & RING_MASK]
        return cells

    def keep_waveforms(self, on_waveform, double per_frame, double burst):
        """Call `on_waveform(centre_frame, samples)` for `burst` pulses at once and `per_frame` on average."""
        self.keeper = Keeper(on_waveform, per_frame, burst, int(self.width_frames / 4))

    def hold_waveforms(self, double per_frame, double burst):
        """Likewise, but into a holder that is asked once the batch is labelled. Call it between batches."""
        cdef int margin = int(self.width_frames / 4)
        self.holder = Holder(self.encoder.channels, self.encoder.capacity, per_frame, burst, margin)
        return self.holder

    def probe(self, double[::1] level, double[::1] noise):
        """Write each channel's background and noise, in counts. Returns the roughness, or None if too early."""
        cdef int cells = <int>(3 * self.lowpass.width), cell_frames = self.lowpass.cell_frames
        cdef int64_t end = self.lowpass.cursor, start = end - cells * cell_frames
        if not level.shape[0] == noise.shape[0] == self.history.channels:
            raise ValueError(f"expected {self.history.channels} channels")
        if self.frames_to_learn_from > 0 or start < self.lowpass.first_frame:
            return None
        for channel in range(self.history.channels):
            # The background does not follow a dead signal, which may be at a rail.
            value = self.baseline.state[0][channel]
            if self.dead_time.flat_run:
                value = frame_at(self.history, end - 1)[channel]
            level[channel] = self.history.origin[channel] + value
        measure_noise(self.history, self.encoder.weights, self.trigger.polarity, start, end, &noise[0])
        return roughness(self.history, self.encoder.weights, start, cells, cell_frames)

    def mark_bridged(self, int64_t frames):
        """The next frames are interpolated, which pulses that include them must say."""
        self.history.bridged_until = self.history.end + frames

    def feed(self, block):
        """Take (frames, channels) of int16, int32, float32 or float64, in C order."""
        # A fused memoryview takes longer to dispatch than a small block takes to scan.
        cdef Py_buffer view
        PyObject_GetBuffer(block, &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)
        try:
            if view.ndim != 2 or view.shape[1] != self.history.channels:
                raise ValueError(f"expected {self.history.channels} channels, got a shape of {np.shape(block)}")
            with nogil:
                self.take(<const char*>view.buf, kind_named(view.format, view.itemsize), view.itemsize, view.shape[0])
        finally:
            PyBuffer_Release(&view)

    cdef int take(self, const char* samples, int kind, Py_ssize_t sample_bytes, Py_ssize_t frames) except -1 nogil:
        cdef Py_ssize_t count
        self.dead_time.least_step = kind == INT16 or kind == INT32
        while frames:
            # Chunks end at fixed frames, so that the origin moves at the same ones however blocks are cut.
            count = min(self.chunk_frames - self.history.end % self.chunk_frames, frames)
            self.history.append(samples, kind, count)
            samples += count * self.history.channels * sample_bytes
            frames -= count
            self.advance()
            if kind != INT16 and self.history.end % self.chunk_frames == 0:
                self.recentre()
        return 0

    cdef void recentre(self) noexcept nogil:
        cdef int channel
        cdef float moved
        if self.trigger.sign and self.frames_to_learn_from <= 0:
            return
        for channel in range(self.history.channels):
            moved = self.history.recentre(channel)
            if moved:
                self.background.move_origin(channel, moved)

    def skip(self, int64_t lost_frames):
        """Go on after a gap. The stream's end is a gap of 0."""
        cdef int64_t end = self.history.end, held = end - self.history.start
        cdef bint can_wait = held + lost_frames < self.warm_up_frames and self.gaps < WARM_UP_GAPS
        with nogil:
            if self.frames_to_learn_from > 0 and held and lost_frames and can_wait:
                self.gap_start[self.gaps], self.gap_end[self.gaps] = end, end + lost_frames
                self.gaps += 1
                self.history.pad(lost_frames)
            else:
                self.cross_gap(lost_frames)

    cdef int cross_gap(self, int64_t lost_frames) except -1 nogil:
        cdef int64_t end = self.history.end
        cdef bint is_short
        if self.frames_to_learn_from > 0:
            self.warm_up(end)
        self.scan_to_gap(end, lost_frames > 0)
        self.forget()
        is_short = lost_frames <= SHORT_GAP_WIDTHS * self.width_frames
        if is_short and self.frames_to_learn_from <= 0 and end > self.history.start:
            self.history.pad(lost_frames)
        else:
            self.history.restart(end + lost_frames)
            self.background.first_held_cell = self.lowpass.cell
        self.resume(end + lost_frames)
        self.follows_gap_at = end + lost_frames
        self.forget()
        if lost_frames > STALE_GAP_WIDTHS * self.width_frames:
            self.frames_to_learn_from = <int64_t>(SURVEY_WIDTHS * self.width_frames)
            self.dead_time.settled_sigma = 0
        return 0

    cdef int advance(self) except -1 nogil:
        cdef bint is_between_pulses
        cdef int64_t dead_run
        while self.frames_to_learn_from <= 0 or self.warm_up_if_ready():
            if self.lowpass.cursor + self.tile_frames > self.history.end:
                self.forget()
                break
            if self.dead_time.is_silent and not self.dead_time.is_constant(self.lowpass.cursor, self.tile_frames):
                # Back a little, to take in the foot of a pulse that has no noise around it.
                self.dead_time.settled_sigma = 0
                self.start_afresh(max(self.lowpass.cursor - <int64_t>self.width_frames, self.lowpass.first_frame))
                continue
            dead_run = self.dead_time.dead_run
            self.scan_until(self.lowpass.cursor + self.tile_frames)
            is_between_pulses = self.trigger.sign == 0 or self.trigger.settling
            if self.dead_time.dead_run:
                continue
            if self.dead_time.raised_run > WHITE_NOISE_WIDTHS * self.width_frames and self.background.is_white():
                self.dead_time.settled_sigma = self.trigger.noise.sigma
            if dead_run > STALE_DEAD_WIDTHS * self.width_frames or is_between_pulses and self.background.is_suspect():
                self.start_afresh(self.lowpass.cursor)
        return 0

    cdef void start_afresh(self, int64_t frame) noexcept nogil:
        self.history.forget_before(frame)
        self.frames_to_learn_from = <int64_t>(SURVEY_WIDTHS * self.width_frames)
        self.may_be_silent = self.dead_time.is_silent = False
        self.dead_time.dead_run = 0

    cdef int warm_up_if_ready(self) except -1 nogil:
        cdef int64_t start, silence = <int64_t>(SHORTEST_SURVEY_WIDTHS * self.width_frames)
        while self.history.end - self.history.start >= self.warm_up_frames:
            start = self.history.start
            # Digital silence teaches nothing about the signal that follows it.
            self.dead_time.is_silent = (
                self.may_be_silent and not self.gaps and self.dead_time.is_constant(start + 1, silence)
            )
            self.warm_up(start + (silence if self.dead_time.is_silent else self.warm_up_frames))
            if self.ever_warmed_up:
                self.frames_to_learn_from = 0
                return True
            # Gaps left next to nothing of that stretch, so begin again after it.
            self.history.forget_before(self.lowpass.cursor)
        return False

    cdef inline void forget(self) noexcept nogil:
        cdef int64_t needed = self.background.frames_needed(), cursor = self.lowpass.cursor
        cdef int64_t most = min(4 * needed + self.chunk_frames, 2 * self.background.look_back_frames)
        if cursor - self.history.start > most:
            self.history.forget_before(cursor - needed)

    cdef int warm_up(self, int64_t end) except -1 nogil:
        """Go over the opening stretch a few times unrecorded, so that its own pulses are not missed."""
        cdef int64_t start = self.history.start, live = end - start
        cdef int64_t reversals = self.trigger.reversals
        cdef float rough_sigma
        cdef int gap, rehearsal
        for gap in range(self.gaps):
            live -= self.gap_end[gap] - self.gap_start[gap]
        if self.ever_warmed_up and live < SHORTEST_SURVEY_WIDTHS * self.width_frames:
            return self.scan_opening(RECORDING, end)
        self.baseline.forget_tones()
        self.scan_opening(MAPPING, end)
        if self.lowpass.cell - self.background.first_held_cell < 2 * self.lowpass.width:
            self.dead_time.blind_frames += live
            self.gaps = 0
            self.resume(end)
            return 0
        self.examine_grain(start, end, end - start - live)
        self.background.survey_opening()
        rough_sigma = self.trigger.noise.sigma
        for rehearsal in range(4):
            # Hum passes for noise until it is learnt, so the first rounds forget quickly.
            self.trigger.noise.memory_tiles = 2 * RECENT_TILES if rehearsal < 2 else NOISE_MEMORY_TILES
            assume(&self.trigger.noise, rough_sigma if rehearsal < 2 else self.trigger.noise.sigma)
            self.trigger.evidence_for = self.trigger.evidence_against = 0
            self.background.return_to_opening(start)
            self.scan_opening(REHEARSING, end)
        # The fewer the samples, the more of their noise the background has fitted.
        self.trigger.noise.variance *= 1 + 16 * self.width_frames / live
        refresh(&self.trigger.noise)
        self.background.return_to_opening(start)
        self.frames_to_learn_from -= live
        self.ever_warmed_up = True
        self.dead_time.settled_sigma = self.dead_time.settled_sigma or self.trigger.noise.sigma
        self.trigger.reversals = reversals
        self.scan_opening(RECORDING, end)
        self.background.confirm_if_unchanged()
        return 0

    cdef void examine_grain(self, int64_t start, int64_t end, int64_t padded) noexcept nogil:
        """A signal that has had noise and now has none is flat, and has not become one of counts."""
        cdef Noise* noise = &self.trigger.noise
        self.grain = grain_of(self.history, self.encoder.weights, start, end, padded, self.dead_time.least_step)
        self.dead_time.has_noise |= self.grain.is_noisy
        self.dead_time.is_counted = self.grain.is_counted and not self.dead_time.has_noise
        self.background.may_crowd = self.dead_time.has_noise or not self.grain.step
        noise.resolution_floor, noise.skew_tiles, noise.largest_count = self.resolution_floor(0), 0, 3e38
        # A pulse of a few cells is as rough as a count, and must not be taken for one.
        if self.dead_time.is_counted or self.lowpass.taps <= 2:
            noise.largest_count = max(self.grain.step, self.dead_time.least_step) / self.lowpass.cell_frames

    cdef inline float resolution_floor(self, float level) noexcept nogil:
        """A quiet level may move by a whole step. A count is one sample among all that the filter averages."""
        if not self.dead_time.is_counted:
            return self.grain.step / 4
        return min(max(self.grain.step / self.smoothed_frames(), 2 * level), self.grain.step) / 4

    cdef inline int smoothed_frames(self) noexcept nogil:
        return self.lowpass.taps * self.lowpass.cell_frames

    cdef int scan_opening(self, Pass stage, int64_t end) except -1 nogil:
        cdef int gap
        self.stage = stage
        self.dead_time.flat_run = 0
        self.background.first_held_cell = self.lowpass.cell
        self.resume(self.history.start)
        for gap in range(self.gaps):
            self.scan_to_gap(self.gap_start[gap], True)
            self.resume(self.gap_end[gap])
        self.scan_until(end)
        self.stage = RECORDING
        if stage == RECORDING:
            self.gaps = 0
        return 0

    cdef void resume(self, int64_t frame) noexcept nogil:
        self.lowpass.restart(frame)
        self.trigger.restart(0 < frame and (frame > self.history.start or frame == self.follows_gap_at))

    cdef int scan_to_gap(self, int64_t end, bint is_gap) except -1 nogil:
        cdef int cells
        cdef int64_t refilling = (self.lowpass.taps - 1) * self.lowpass.cell_frames
        self.scan_until(end)
        cells = (end - self.lowpass.cursor) // self.lowpass.cell_frames
        if cells:
            self.scan_cells(cells)
        self.trigger.interrupt()
        if is_gap and self.stage == RECORDING:
            # A pulse that sets in while the filter refills is taken for one that began in the gap.
            self.dead_time.blind_frames += min(end - self.lowpass.cursor + refilling, end - self.lowpass.first_frame)
        return self.hand_over()

    cdef int scan_until(self, int64_t end) except -1 nogil:
        cdef bint can_teach
        while self.lowpass.cursor + self.tile_frames <= end:
            can_teach = self.stage != MAPPING and self.dead_time.look_ahead(self.stage == RECORDING)
            self.scan_cells(self.lowpass.tile_cells)
            if self.stage == RECORDING:
                self.dead_time.count_tile()
            if can_teach:
                if self.dead_time.is_counted:
                    self.trigger.noise.resolution_floor = self.resolution_floor(self.lowpass.expected - self.grain.zero)
                self.background.follow()
            if fabsf(self.background.step) > self.trigger.threshold and self.stage == RECORDING:
                with gil:
                    self.on_step(self.dead_time.live_frames, self.background.step * (self.trigger.polarity or 1))
            self.background.step = self.trigger.wasted_cells = 0
        return 0

    cdef bint is_glitch(self, const Pulse* pulse, int64_t start, int64_t end) noexcept nogil:
        """No particle's light is all in a sample or two, or leaps to a flat top."""
        cdef int frames = self.smoothed_frames()
        cdef float first = trigger_sample(self.history, self.encoder.weights, start), before = 0, value
        cdef float top = 0, leap = 0, noise = 6 * sqrtf(self.trigger.noise.variance * frames)
        cdef int64_t frame
        for frame in range(start + 1, end):
            value = pulse.sign * (trigger_sample(self.history, self.encoder.weights, frame) - first)
            top, leap, before = max(top, value), max(leap, fabsf(value - before)), value
        if frames < 3 or pulse.flags & TOO_LONG or not self.dead_time.has_noise:
            return False
        if pulse.is_narrow:
            return top - noise > min(<float>0.7 * frames, <float>4) * pulse.peak
        return leap > <float>0.9 * top

    cdef inline int scan_cells(self, int count) except -1 nogil:
        self.lowpass.run(count, self.trigger.residuals)
        if self.stage == MAPPING:
            self.trigger.cell += count
            return 0
        self.trigger.scan(count)
        if self.stage == RECORDING:
            self.dead_time.live_frames += count * self.lowpass.cell_frames
        return self.hand_over() if self.trigger.pulse_count else 0

    cdef int hand_over(self) except -1 nogil:
        cdef int64_t earliest = self.lowpass.first_frame, latest = self.lowpass.cursor
        cdef Pulse* pulse
        cdef Cut cut
        cdef int index
        if self.stage != RECORDING:
            return 0
        for index in range(self.trigger.pulse_count):
            pulse = &self.trigger.pulses[index]
            cut.start = max(<int64_t>frame_of(self.lowpass, pulse.start), earliest)
            cut.end = max(<int64_t>frame_of(self.lowpass, pulse.end), cut.start + 1)
            cut.centre = max(frame_of(self.lowpass, pulse.centre), earliest)
            cut.sign = pulse.sign
            cut.flags = pulse.flags | REPEATED * self.dead_time.repeats.is_stuck
            if pulse.peak < self.least_peak:
                continue
            if pulse.is_narrow or self.dead_time.flat_until > cut.start:
                cut.flags |= GLITCH * self.is_glitch(pulse, cut.start, cut.end)
            if (self.dead_time.is_recovering or self.dead_time.dead_run) and not cut.flags & (GLITCH | TOO_LONG):
                self.dead_time.pulses_while_blind += 1
            self._live_centres[self.encoder.count] = self.dead_time.live_frames - (latest - cut.centre)
            predict(self.baseline, cut.start, self.baseline.groups, cut.level_before)
            predict(self.baseline, cut.end, self.baseline.groups, cut.level_after)
            if self.keeper is not None:
                self.keeper.offer(self.history, &cut, earliest, latest)
            if self.holder is not None:
                self.holder.offer(self.history, &cut, self.encoder.count, earliest, latest)
            self._thresholds[self.encoder.count] = max(self.trigger.threshold, self.least_peak)
            self.encoder.add(self.history, &cut, self.lowpass.cell_frames, False)
        return 0
