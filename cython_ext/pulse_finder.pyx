"""The streaming pulse finder: samples in, one encoded row per pulse out.

    sample_buffer -> lowpass -> trigger -> encode, with baseline_tracker following behind the trigger

Work advances in tiles of half a pulse, counted from the start of the stream or the last gap, so the
result does not depend on how the stream is divided into blocks. Samples of int16 are summed as integers,
and only those of a pulse are converted one by one.
"""

cimport cython
from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_FORMAT, PyBuffer_Release, PyObject_GetBuffer
from libc.math cimport fabsf
from libc.stdint cimport int64_t

from cython_ext.baseline cimport Baseline, predict
from cython_ext.baseline_tracker cimport SHORTEST_ESTIMATE_WIDTHS, ESTIMATE_WIDTHS, BaselineTracker
from cython_ext.dead_time cimport DeadTime
from cython_ext.encode cimport Segment, Encoder
from cython_ext.flags cimport GAP, GLITCH, REPEATED, TOO_LONG
from cython_ext.glitch cimport is_glitch
from cython_ext.lowpass cimport LowPass, frame_of
from cython_ext.noise cimport NOISE_MEMORY_TILES, RECENT_TILES, assume, refresh
from cython_ext.reservoir cimport Reservoir
from cython_ext.sample_buffer cimport INT16, INT32, SampleBuffer, kind_named, sample_at
from cython_ext.signal_monitor cimport measure_noise, roughness
from cython_ext.simd cimport LONGEST_INT16_SUM
from cython_ext.trigger cimport RING_CELLS, RING_MASK, Pulse, Trigger
from cython_ext.waveform_capture cimport WaveformCapture

from collections import namedtuple

import numpy as np

# A sudden change of the baseline: its live frame, and its size in counts, positive in the pulses' direction.
BaselineStep = namedtuple("BaselineStep", "live_frame size")

cdef enum:
    # Copied at a time: few enough to stay in the first-level cache until they are used.
    CHUNK_SAMPLES = 4096
    WARM_UP_WIDTHS = 96
    WARM_UP_GAPS = 256
    MOST_CLIPPED_ROUNDS = 32
    # The buffer reaches across a short gap. After a stale one the background is measured anew.
    SHORT_GAP_WIDTHS = 16
    STALE_GAP_WIDTHS = 500
    # It is also measured anew after a dead stretch of this length.
    STALE_DEAD_WIDTHS = 64
    # White noise that has risen for this long, as with daylight, is no disturbance to wait out.
    WHITE_NOISE_WIDTHS = 128

cdef enum Pass:
    FILTERING, LEARNING, RECORDING


@cython.final
cdef class PulseFinder:
    """Adds a row to the encoder for each pulse, and each `BaselineStep` to the encoder's output."""

    cdef Encoder encoder
    cdef SampleBuffer buffer
    cdef Baseline baseline
    cdef LowPass lowpass
    cdef Trigger trigger
    cdef BaselineTracker tracker
    cdef readonly DeadTime dead_time
    cdef float least_peak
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

    cdef public WaveformCapture waveforms
    cdef public Reservoir reservoir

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
    ):
        if not 4 <= round(width_frames) <= 1e6 or not 2 <= too_long_widths <= 24:
            raise ValueError("expected a pulse of 4 to 1e6 frames, and a limit of 2 to 24 widths")
        self.encoder = encoder
        self.width_frames = width_frames
        self.chunk_frames = max(1, CHUNK_SAMPLES // encoder.channels)
        self.warm_up_frames = <int64_t>(WARM_UP_WIDTHS * width_frames)
        capacity = self.warm_up_frames + 2 * self.chunk_frames
        # The longest sums are over a width, and over a bin of the longest pulse in the reservoir.
        self.buffer = SampleBuffer(encoder.channels, capacity, 4 * width_frames <= LONGEST_INT16_SUM)
        self.lowpass = LowPass(self.buffer, encoder.weights, sample_rate_hz, width_frames)
        self.baseline = self.lowpass.baseline
        self.tile_frames = self.lowpass.tile_frames
        self.trigger = Trigger(self.lowpass.width, polarity, threshold_sigma, release_sigma, too_long_widths)
        self.tracker = BaselineTracker(self.lowpass, self.trigger)
        self.dead_time = DeadTime(self.tracker, encoder, sample_rate_hz)
        encoder.reserve(self.tracker.look_back_frames)
        self.waveforms, self.reservoir = WaveformCapture(0, 0), Reservoir(0, 1, encoder.channels)
        self.least_peak = least_peak
        self.stage = RECORDING
        self.may_be_silent = True
        self.frames_to_learn_from = <int64_t>(ESTIMATE_WIDTHS * width_frames)

    @property
    def position(self):
        """The number of the next frame, counting lost ones."""
        return self.buffer.end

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
    def is_counted(self):
        return self.tracker.resolution.is_counted

    @property
    def usual_shape(self):
        """The skewness and kurtosis of recent pulses."""
        return self.trigger.shapes.skewness.usual, self.trigger.shapes.kurtosis.usual

    def recent_cells(self):
        """The latest of the trigger's signal less its background: smoothed, and before that."""
        cdef int count = min(self.lowpass.cell, RING_CELLS // 2), i
        cells = np.empty((2, count), np.float32)
        cdef float[:, ::1] out = cells
        for i in range(count):
            out[0, i] = self.trigger.residuals[(self.lowpass.cell - count + i) & RING_MASK]
            out[1, i] = self.lowpass.unsmoothed[(self.lowpass.cell - count + i) & RING_MASK]
        return cells

    def measure_levels(self, double[::1] level, double[::1] noise):
        """Write each channel's background and noise, in counts. Returns the roughness, or None if too early."""
        cdef int cells = <int>(3 * self.lowpass.width), cell_frames = self.lowpass.cell_frames
        cdef int64_t end = self.lowpass.cursor, start = end - cells * cell_frames
        if not level.shape[0] == noise.shape[0] == self.buffer.channels:
            raise ValueError(f"expected {self.buffer.channels} channels")
        if self.frames_to_learn_from > 0 or start < self.lowpass.first_frame:
            return None
        for channel in range(self.buffer.channels):
            # The background does not follow a dead signal, which may be at a rail.
            value = self.baseline.state[0][channel]
            if self.dead_time.flat_run:
                value = sample_at(self.buffer, end - 1, channel)
            level[channel] = self.buffer.origin[channel] + value
        measure_noise(self.buffer, self.trigger.polarity, start, end, &noise[0])
        return roughness(self.buffer, start, cells, cell_frames)

    def mark_bridged(self, int64_t frames):
        """The next frames are interpolated, which pulses that include them must say."""
        self.buffer.mark_bridged(frames)

    def feed(self, block):
        """Take (frames, channels) of int16, int32, float32 or float64, in C order."""
        # A fused memoryview takes longer to dispatch than a small block takes to scan.
        cdef Py_buffer view
        PyObject_GetBuffer(block, &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)
        try:
            if view.ndim != 2 or view.shape[1] != self.buffer.channels:
                raise ValueError(f"expected {self.buffer.channels} channels, got a shape of {np.shape(block)}")
            with nogil:
                self.take(<const char*>view.buf, kind_named(view.format, view.itemsize), view.itemsize, view.shape[0])
        finally:
            self.buffer.give_back()
            PyBuffer_Release(&view)

    cdef int take(self, const char* samples, int kind, Py_ssize_t sample_bytes, Py_ssize_t frames) except -1 nogil:
        cdef Py_ssize_t done = 0, count
        cdef const char* at
        self.tracker.resolution.least_step = kind == INT16 or kind == INT32
        while done < frames:
            at = samples + done * self.buffer.channels * sample_bytes
            count = self.buffer.borrow(at, done, frames - done) if kind == INT16 else 0
            if count:
                self.advance()
            else:
                # Chunks end at fixed frames, so that the origin moves at the same ones however the blocks fall.
                count = min(self.chunk_frames - self.buffer.end % self.chunk_frames, frames - done)
                self.buffer.append(at, kind, count)
                self.advance()
                if kind != INT16 and self.buffer.end % self.chunk_frames == 0:
                    self.recentre()
            done += count
        return 0

    cdef void recentre(self) noexcept nogil:
        cdef int channel
        cdef float moved
        if self.trigger.sign and self.frames_to_learn_from <= 0:
            return
        for channel in range(self.buffer.channels):
            moved = self.buffer.recentre(channel)
            if moved:
                self.tracker.move_origin(channel, moved)

    def skip(self, int64_t lost_frames):
        """Go on after a gap. The stream's end is a gap of 0."""
        cdef int64_t end = self.buffer.end, held = end - self.buffer.start
        cdef bint can_wait = held + lost_frames < self.warm_up_frames and self.gaps < WARM_UP_GAPS
        with nogil:
            if self.frames_to_learn_from > 0 and held and lost_frames and can_wait:
                self.gap_start[self.gaps], self.gap_end[self.gaps] = end, end + lost_frames
                self.gaps += 1
                self.buffer.pad(lost_frames)
            else:
                self.cross_gap(lost_frames)

    cdef int cross_gap(self, int64_t lost_frames) except -1 nogil:
        cdef int64_t end = self.buffer.end
        cdef bint is_short
        if self.frames_to_learn_from > 0:
            self.warm_up(end)
        self.scan_to_gap(end, lost_frames > 0)
        self.forget()
        is_short = lost_frames <= SHORT_GAP_WIDTHS * self.width_frames
        if is_short and self.frames_to_learn_from <= 0 and end > self.buffer.start:
            self.buffer.pad(lost_frames)
        else:
            self.buffer.restart(end + lost_frames)
            self.tracker.first_held_cell = self.lowpass.cell
        self.resume(end + lost_frames)
        self.follows_gap_at = end + lost_frames
        self.forget()
        if lost_frames > STALE_GAP_WIDTHS * self.width_frames:
            self.frames_to_learn_from = <int64_t>(ESTIMATE_WIDTHS * self.width_frames)
            self.dead_time.accept_noise(0)
        return 0

    cdef int advance(self) except -1 nogil:
        cdef bint is_between_pulses
        cdef int64_t dead_run
        while self.frames_to_learn_from <= 0 or self.warm_up_if_ready():
            if self.lowpass.cursor + self.tile_frames > self.buffer.end:
                self.forget()
                break
            if self.dead_time.is_silent and not self.dead_time.is_constant(self.lowpass.cursor, self.tile_frames):
                # Back a little, to take in the foot of a pulse that has no noise around it.
                self.dead_time.accept_noise(0)
                self.restart_warm_up(max(self.lowpass.cursor - <int64_t>self.width_frames, self.lowpass.first_frame))
                continue
            dead_run = self.dead_time.dead_run
            self.scan_until(self.lowpass.cursor + self.tile_frames)
            is_between_pulses = self.trigger.sign == 0 or self.trigger.settling
            if self.dead_time.dead_run:
                continue
            if self.dead_time.raised_run > WHITE_NOISE_WIDTHS * self.width_frames and self.tracker.is_white():
                self.dead_time.accept_noise(self.trigger.noise.sigma)
            if dead_run > STALE_DEAD_WIDTHS * self.width_frames or is_between_pulses and self.tracker.is_suspect():
                self.restart_warm_up(self.lowpass.cursor)
        return 0

    cdef void restart_warm_up(self, int64_t frame) noexcept nogil:
        self.buffer.forget_before(frame)
        self.frames_to_learn_from = <int64_t>(ESTIMATE_WIDTHS * self.width_frames)
        self.may_be_silent = False
        self.dead_time.end_dead_run()

    cdef int warm_up_if_ready(self) except -1 nogil:
        cdef int64_t start, silence = <int64_t>(SHORTEST_ESTIMATE_WIDTHS * self.width_frames)
        while self.buffer.end - self.buffer.start >= self.warm_up_frames:
            start = self.buffer.start
            # Digital silence says nothing about the signal that follows it.
            self.dead_time.expect_silence(
                self.may_be_silent and not self.gaps and self.dead_time.is_constant(start + 1, silence)
            )
            self.warm_up(start + (silence if self.dead_time.is_silent else self.warm_up_frames))
            if self.ever_warmed_up:
                self.frames_to_learn_from = 0
                return True
            # Gaps left next to nothing of that stretch, so begin again after it.
            self.buffer.forget_before(self.lowpass.cursor)
        return False

    cdef inline void forget(self) noexcept nogil:
        self.buffer.forget_before(self.lowpass.cursor - self.tracker.frames_needed())

    cdef int warm_up(self, int64_t end) except -1 nogil:
        """Go over the opening stretch a few times unrecorded, so that its own pulses are not missed."""
        cdef int64_t start = self.buffer.start, live = end - start
        cdef int64_t reversals = self.trigger.reversals
        cdef float rough_sigma
        cdef int gap, turn
        for gap in range(self.gaps):
            live -= self.gap_end[gap] - self.gap_start[gap]
        if self.ever_warmed_up and live < SHORTEST_ESTIMATE_WIDTHS * self.width_frames:
            return self.scan_opening(RECORDING, end)
        self.baseline.forget_tones()
        self.scan_opening(FILTERING, end)
        if self.lowpass.cell - self.tracker.first_held_cell < 2 * self.lowpass.width:
            self.dead_time.count_frames(0, live)
            self.gaps = 0
            self.resume(end)
            return 0
        self.tracker.estimate_opening(start, end, end - start - live)
        rough_sigma = self.trigger.noise.sigma
        # Hum passes for noise until it is learnt, so the first rounds forget quickly.
        for turn in range(2):
            self.learn_from_opening(end, rough_sigma, 2 * RECENT_TILES)
        for turn in range(MOST_CLIPPED_ROUNDS):
            if not self.tracker.takes_pulses_for_noise():
                break
            self.learn_clipped(end)
        for turn in range(2):
            self.learn_from_opening(end, self.trigger.noise.sigma, NOISE_MEMORY_TILES)
        # The fewer the samples, the more of their noise the background has fitted.
        self.trigger.noise.variance *= 1 + 16 * self.width_frames / live
        refresh(&self.trigger.noise)
        self.tracker.return_to_opening(start)
        self.frames_to_learn_from -= live
        self.ever_warmed_up = True
        self.dead_time.accept_noise(self.dead_time.settled_sigma or self.trigger.noise.sigma)
        self.trigger.reversals = reversals
        self.scan_opening(RECORDING, end)
        self.tracker.confirm_if_unchanged()
        return 0

    cdef int learn_from_opening(self, int64_t end, float sigma, int memory_tiles) except -1 nogil:
        self.trigger.noise.memory_tiles = memory_tiles
        assume(&self.trigger.noise, sigma)
        self.trigger.evidence_for = self.trigger.evidence_against = 0
        self.tracker.return_to_opening(self.buffer.start)
        return self.scan_opening(LEARNING, end)

    cdef int learn_clipped(self, int64_t end) except -1 nogil:
        """Sigma clipping. Hum can start the threshold above a busy stream's pulses, which then hold it up."""
        cdef float threshold = self.trigger.threshold_sigma, release = self.trigger.release_sigma
        self.trigger.threshold_sigma, self.trigger.release_sigma = min(threshold, <float>3), min(release, <float>2)
        self.learn_from_opening(end, self.trigger.noise.sigma, 2 * RECENT_TILES)
        self.trigger.threshold_sigma, self.trigger.release_sigma = threshold, release
        return 0

    cdef int scan_opening(self, Pass stage, int64_t end) except -1 nogil:
        cdef int gap
        self.stage = stage
        self.dead_time.begin_pass()
        self.tracker.first_held_cell = self.lowpass.cell
        self.resume(self.buffer.start)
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
        self.trigger.restart(0 < frame and (frame > self.buffer.start or frame == self.follows_gap_at))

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
            self.dead_time.count_frames(0, min(end - self.lowpass.cursor + refilling, end - self.lowpass.first_frame))
        return self.encode_pulses()

    cdef int scan_until(self, int64_t end) except -1 nogil:
        cdef bint is_informative
        cdef float size
        while self.lowpass.cursor + self.tile_frames <= end:
            is_informative = self.stage != FILTERING and self.dead_time.look_ahead(self.stage == RECORDING)
            self.scan_cells(self.lowpass.tile_cells)
            if self.stage == RECORDING:
                self.dead_time.count_tile()
            if is_informative:
                self.tracker.follow()
            if fabsf(self.tracker.step) > self.trigger.threshold and self.stage == RECORDING:
                with gil:
                    size = self.tracker.step * (self.trigger.polarity or 1)
                    self.encoder.output.append(BaselineStep(self.dead_time.live_frames, size))
            self.tracker.step = self.trigger.wasted_cells = 0
        return 0

    cdef inline int scan_cells(self, int count) except -1 nogil:
        self.lowpass.run(count, self.trigger.residuals)
        if self.stage == FILTERING:
            self.trigger.cell += count
            return 0
        self.trigger.scan(count)
        if self.stage == RECORDING:
            self.dead_time.count_frames(count * self.lowpass.cell_frames, 0)
        return self.encode_pulses() if self.trigger.pulse_count else 0

    cdef int encode_pulses(self) except -1 nogil:
        cdef int64_t earliest = self.lowpass.first_frame, latest = self.lowpass.cursor
        cdef bint is_suspect
        cdef Pulse* pulse
        cdef Segment segment
        cdef int index
        if self.stage != RECORDING:
            return 0
        for index in range(self.trigger.pulse_count):
            pulse = &self.trigger.pulses[index]
            segment.start = max(<int64_t>frame_of(self.lowpass, pulse.start), earliest)
            segment.end = max(<int64_t>frame_of(self.lowpass, pulse.end), segment.start + 1)
            segment.centre = max(frame_of(self.lowpass, pulse.centre), earliest)
            segment.sign = pulse.sign
            segment.flags = pulse.flags | REPEATED * self.dead_time.repeats.is_stuck
            if pulse.peak < self.least_peak:
                continue
            is_suspect = pulse.is_narrow or self.dead_time.flat_until > segment.start
            if is_suspect and self.tracker.resolution.has_noise and not pulse.flags & TOO_LONG:
                if is_glitch(self.lowpass, pulse, segment.start, segment.end, self.trigger.noise.variance):
                    segment.flags |= GLITCH
            if not segment.flags & (GLITCH | TOO_LONG):
                self.dead_time.count_pulse()
            segment.threshold = max(self.trigger.threshold, self.least_peak)
            segment.live_centre = self.dead_time.live_frames - (latest - segment.centre)
            predict(self.baseline, segment.start, self.baseline.groups, segment.level_before)
            predict(self.baseline, segment.end, self.baseline.groups, segment.level_after)
            self.capture(&segment)
            if not segment.flags & (GAP | GLITCH | TOO_LONG | REPEATED):
                self.reservoir.offer(self.buffer, &segment, self.encoder.found)
            self.encoder.add(self.buffer, &segment, self.lowpass.cell_frames, False)
        return 0

    cdef inline int capture(self, const Segment* segment) except -1 nogil:
        if not self.waveforms.take_token(segment.start):
            return 0
        cdef int64_t margin = <int64_t>(self.width_frames / 4)
        cdef int64_t start = max(segment.start - margin, self.lowpass.first_frame)
        cdef int64_t end = min(segment.end + margin, self.lowpass.cursor)
        return self.waveforms.copy(self.buffer, self.encoder.found, start, end)
