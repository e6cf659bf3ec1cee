# The standard deviation of the filtered trigger signal: an exponential moving average over tiles with no pulse.

from libc.math cimport fabsf, sqrtf

cdef enum:
    # Good to 2%. At six sigmas, 6% too low would already give ten times the false triggers.
    NOISE_MEMORY_TILES = 1000
    RECENT_TILES = 16
    SKEW_SIGMAS = 4


cdef struct Noise:
    float sigma
    float variance
    float recent_variance
    float tiles
    float memory_tiles
    # A signal quieter than its own resolution still moves in steps.
    float resolution_floor
    # Rounding errors, and the tails of noise-free pulses, scale with the tallest recent pulse.
    float rounding_floor
    # The second and third cumulants of the cells before smoothing, and the tiles behind them.
    float second, third, skew_tiles
    # Added to sigma, so that a threshold is crossed by skewed noise as seldom as by Gaussian noise.
    float skew_allowance
    # The most that one count can add to a cell.
    float largest_count


cdef inline void refresh(Noise* noise) noexcept nogil:
    noise.sigma = max(sqrtf(noise.variance) + noise.skew_allowance, noise.resolution_floor, noise.rounding_floor)


cdef inline void assume(Noise* noise, float sigma) noexcept nogil:
    """Start again from a rough figure, which measurements soon outweigh."""
    noise.variance = noise.recent_variance = sigma * sigma
    noise.tiles = RECENT_TILES
    refresh(noise)


cdef inline void observe_skew(Noise* noise, const float* cells, int count, int taps, float sigmas) noexcept nogil:
    """Counting noise has a long tail. Its third cumulant over its second is the height of one count, and the
    Cornish-Fisher expansion says by how many of those the threshold must rise.

    The cumulants are k-statistics within half a pulse.
    """
    cdef float mean = 0, squares = 0, cubes = 0, steps = 0, deviation, weight, chance
    cdef int i
    for i in range(count):
        mean += cells[i]
    mean /= count
    for i in range(count):
        deviation = cells[i] - mean
        squares += deviation * deviation
        cubes += deviation * deviation * deviation
    for i in range(1, count):
        steps += (cells[i] - cells[i - 1]) * (cells[i] - cells[i - 1])
    # Von Neumann's ratio is about 2 for noise, and far less for a pulse that stayed under the threshold.
    if steps < <float>0.9 * squares:
        return
    noise.skew_tiles = min(noise.skew_tiles + 1, <float>NOISE_MEMORY_TILES)
    weight, chance = 1 / noise.skew_tiles, <float>count / ((count - 1) * (count - 2))
    noise.second += (squares / (count - 1) - noise.second) * weight
    noise.third += (cubes * chance - noise.third) * weight
    noise.skew_allowance = 0
    if noise.second > <float>1e-20:
        deviation = noise.third / noise.second
        # Gaussian noise gives a skewness whose variance is 6 x `chance` a tile.
        if deviation * deviation > SKEW_SIGMAS * SKEW_SIGMAS * 6 * chance * weight * noise.second:
            deviation = min(fabsf(deviation), noise.largest_count) / taps
            noise.skew_allowance = deviation * max(sigmas - 1 / sigmas, <float>0) / 6


cdef inline void observe(Noise* noise, float mean_square) noexcept nogil:
    # Clipped, so that pulses just too dim to trigger do not pass for noise.
    mean_square = max(min(mean_square, 8 * noise.sigma * noise.sigma), <float>1e-30)
    noise.tiles = min(noise.tiles + 1, noise.memory_tiles)
    noise.variance += (mean_square - noise.variance) / noise.tiles
    noise.recent_variance += (mean_square - noise.recent_variance) * (<float>1 / RECENT_TILES)
    noise.rounding_floor = max(noise.rounding_floor * <float>0.98, <float>1e-15)
    if noise.recent_variance * 8 < noise.variance:
        assume(noise, 2 * sqrtf(noise.recent_variance))
    elif noise.recent_variance > 3 * noise.variance:
        assume(noise, sqrtf(noise.recent_variance))
    refresh(noise)
