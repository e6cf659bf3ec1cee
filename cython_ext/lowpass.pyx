"""The signal that the trigger watches: its channels summed, decimated, smoothed and less their background.

Frames are summed in cells of a twelfth of a pulse, and a boxcar of a quarter of a pulse runs over those.
That keeps four fifths of a matched filter's gain, yet leaves a valley between pulses that touch.
"""

cimport cython
from libc.stdint cimport int16_t
from libc.string cimport memcpy, memmove

from cython_ext.baseline cimport predict
from cython_ext.sample_buffer cimport frame_at, held, sum_frames
from cython_ext.simd cimport LANES, groups_of, kernel, lane_sum, lanes, load, ramp, splat, store

CELLS_PER_WIDTH = 12


def frames_per_cell(double width_frames):
    """Heights are smoothed over this many frames too, whether a pulse is segmented or in a stream."""
    return max(1, round(width_frames / CELLS_PER_WIDTH))


@cython.final
cdef class LowPass:
    def __init__(self, SampleBuffer buffer, weights, double sample_rate_hz, double width_frames):
        self.buffer = buffer
        self.cell_frames = frames_per_cell(width_frames)
        self.width = width_frames / self.cell_frames
        self.taps = max(1, round(self.width / 4))
        self.tile_cells = max(2, round(self.width / 2))
        self.tile_frames, self.smoothed_frames = self.tile_cells * self.cell_frames, self.taps * self.cell_frames
        self.delay_frames = (self.smoothed_frames - self.cell_frames) // 2
        self.next_sum = self.sums + MAX_TAPS
        self.baseline = Baseline(buffer.channels, sample_rate_hz, self.tile_frames)
        for channel in range(buffer.channels):
            buffer.weights[channel] = weights[channel]
            if weights[channel]:
                buffer.weighted_channels = channel + 1
        self.groups = groups_of(buffer.weighted_channels)

    cdef void restart(self, int64_t frame) noexcept nogil:
        cdef int64_t cell
        for cell in range(max(self.first_cell, self.cell - RING_CELLS), self.cell):
            self.earlier_starts[cell & RING_MASK] = start_of(self, cell)
        self.cursor = self.first_frame = frame
        self.first_cell, self.tiles = self.cell, self.tile

    cdef void run(self, int count, float* residuals) noexcept nogil:
        """Filter the next tile into the ring of residuals, or fewer cells if a restart follows."""
        if self.tile == self.tiles:
            sum_ahead(self, count)
        filter_cells(self, count, residuals)

    cdef void refresh_background(self) noexcept nogil:
        look_up_background(self)

    cdef void move_origin(self, int channel, float moved) noexcept nogil:
        """The channel's samples have been lowered by so much, with no whole tile waiting."""
        cdef int tap
        self.means[self.tile][channel] -= moved
        for tap in range(1, MAX_TAPS):
            self.next_sum[-tap] -= moved * self.buffer.weights[channel] * self.cell_frames
        look_up_background(self)


cdef kernel sum_ahead(LowPass self, int count) noexcept nogil:
    """Sum the tiles that the buffer holds. This needs no background, so a quiet stretch streams through."""
    cdef const void* first = frame_at(self.buffer, self.cursor)
    cdef int channels = self.buffer.channels
    memmove(self.sums, self.next_sum - MAX_TAPS, MAX_TAPS * sizeof(float))
    memmove(self.means[0], self.means[self.tile], self.groups * LANES * sizeof(float))
    self.tile, self.next_sum = 0, self.sums + MAX_TAPS
    self.tiles = min(max((self.buffer.end - self.cursor) // self.tile_frames, 1), <int64_t>TILES_AHEAD)
    if not self.buffer.holds_int16:
        sum_cells(self, <const float*>first, channels, count)
    elif channels == LANES:
        sum_cells(self, <const int16_t*>first, LANES, count)
    else:
        sum_cells(self, <const int16_t*>first, channels, count)


cdef inline void sum_cells(LowPass self, const held* first, Py_ssize_t channels, int count) noexcept nogil:
    cdef Py_ssize_t frames = self.cell_frames, tiles = self.tiles, group, tile, i
    cdef const held* at
    cdef float* out
    cdef lanes weights, origin, cell, total, per_frame = splat(<float>1 / (count * frames))
    for group in range(self.groups):
        at, out = first + group * LANES, self.next_sum
        weights, origin = load(self.buffer.weights + group * LANES), load(self.buffer.origin_row + group * LANES)
        for tile in range(tiles):
            total = splat(0)
            for i in range(count):
                cell = sum_frames(at, channels, frames, origin)
                total += cell
                out[i] = out[i] + lane_sum(cell * weights) if group else lane_sum(cell * weights)
                at += frames * channels
            store(self.means[1 + tile] + group * LANES, total * per_frame)
            out += count


cdef kernel filter_cells(LowPass self, int count, float* residuals) noexcept nogil:
    """Whole vectors are stored, over the oldest cells of the rings and beyond their ends."""
    cdef Py_ssize_t taps = self.taps, at = self.cell & RING_MASK, i = 0, tap
    cdef float scale = <float>1 / self.smoothed_frames, before
    cdef float* sums = self.next_sum
    cdef lanes filtered, expected, per_cell = splat(<float>1 / count)
    cdef bint is_first = self.cursor == self.first_frame
    if is_first:
        for tap in range(1, taps):
            sums[-tap] = sums[0]
        self.refresh_background()
    before = self.expected
    self.tile += 1
    self.next_sum += count
    self.cell += count
    self.cursor += count * self.cell_frames
    look_up_background(self)
    while i < count:
        expected = splat(before) + splat(self.expected - before) * (ramp() + splat(i + 1)) * per_cell
        filtered = load(sums + i)
        store(self.unsmoothed + at + i, filtered * splat(scale * taps) - expected)
        # Of a constant length, so that it unrolls.
        for tap in range(1, MAX_TAPS):
            if tap < taps:
                filtered += load(sums + i - tap)
        store(residuals + at + i, filtered * splat(scale) - expected)
        i += LANES
    if is_first:
        # The first outputs repeat the first that has all its taps.
        for i in range(min(taps, count) - 1):
            residuals[at + i] = residuals[at + min(taps, count) - 1]
    if at + count > RING_CELLS:
        memcpy(residuals, residuals + RING_CELLS, (at + count - RING_CELLS) * sizeof(float))
        memcpy(self.unsmoothed, self.unsmoothed + RING_CELLS, (at + count - RING_CELLS) * sizeof(float))
    if at < LANES or at + count + LANES > RING_CELLS:
        store(residuals + RING_CELLS, load(residuals))


cdef inline void look_up_background(LowPass self) noexcept nogil:
    """That under the last output. Between two such points it is taken as straight."""
    cdef float levels[MAX_CHANNELS]
    cdef lanes total = splat(0)
    cdef Py_ssize_t group
    predict(self.baseline, self.cursor - ((self.smoothed_frames + 1) >> 1), self.groups, levels)
    for group in range(self.groups):
        total += load(levels + group * LANES) * load(self.buffer.weights + group * LANES)
    self.expected = lane_sum(total)
