# What the chips share: light, faults, the BUSY or DRDY pin, and precomputed frames.
#
# Nothing runs in the background. Each call from the command first runs the chip up to the present,
# so conversions and edges have exact times however busy the machine is.

cdef enum:
    PRECOMPUTED_FRAMES = 4096
    PRECOMPUTED_BYTES = 40


cdef struct Model:
    unsigned int spi_modes  # bit n is set if mode n works
    double max_sclk_hz
    bint reset_level  # the level of the pin that resets the chip
    void (*power_up)(int64_t time_ns) noexcept nogil
    void (*run_until)(int64_t time_ns) noexcept nogil
    # Chip select falls; bytes cross, from `first` to the frame's length; chip select rises.
    void (*select)(int64_t time_ns) noexcept nogil
    void (*shift)(int first, int64_t start_ns, int64_t end_ns) noexcept nogil
    void (*deselect)(int64_t time_ns) noexcept nogil
    void (*end_reset)(int64_t time_ns, int64_t held_ns) noexcept nogil
    void (*convst)(int64_t time_ns) noexcept nogil
    int64_t (*next_edge_ns)() noexcept nogil


cdef struct Precomputed:
    int64_t setup_number
    int length
    uint8_t miso[PRECOMPUTED_BYTES]


cdef Board* board
cdef Model model
cdef Precomputed precomputed[PRECOMPUTED_FRAMES]
cdef bint light_failed


cdef int64_t enter() noexcept nogil:
    """Lock the board, run it up to the present and return its time."""
    if pthread_mutex_lock(&board.lock):
        pthread_mutex_consistent(&board.lock)
    board.clock_owner = thread_id()
    cdef int64_t time_ns = max(now_ns(), board.time_ns)
    if not board.epoch_ns:
        store_release(&board.epoch_ns, time_ns, RELEASE)
        board.spi_hz = board.host.spi_core_hz // 2
        board.setup_number = 1
        follow_wet_end()
        model.power_up(time_ns - SECOND // 100)
    run_until(time_ns)
    return time_ns


cdef void leave() noexcept nogil:
    schedule_wake_up()
    pthread_mutex_unlock(&board.lock)


cdef void run_until(int64_t time_ns) noexcept nogil:
    cdef Fault* fault
    cdef int64_t index, reset_ns
    for index in range(load_acquire(&board.fault_count, ACQUIRE)):
        fault = &board.faults[index]
        reset_ns = max(board.epoch_ns + fault.start_ns, board.time_ns)
        if fault.kind == RESET and not fault.spent and reset_ns <= time_ns:
            fault.spent = True
            model.run_until(reset_ns)
            board.time_ns = reset_ns
            reset_chip(reset_ns)
    model.run_until(time_ns)
    board.time_ns = time_ns


cdef void reset_chip(int64_t time_ns) noexcept nogil:
    board.counters.resets += 1
    board.setup_number += 1
    model.power_up(time_ns)


cdef bint chip_listens(int64_t time_ns) noexcept nogil:
    return not board.in_reset and time_ns >= board.deaf_until_ns


cdef void count_conversion_read(int64_t converted_ns) noexcept nogil:
    board.counters.conversions_read += 1
    board.counters.last_read_ns = converted_ns
    if not board.counters.first_read_ns:
        board.counters.first_read_ns = converted_ns


cdef inline Fault* fault_at(FaultKind kind, int64_t time_ns) noexcept nogil:
    cdef Fault* fault
    cdef int64_t index
    for index in range(load_acquire(&board.fault_count, ACQUIRE)):
        fault = &board.faults[index]
        if fault.kind == kind and fault.start_ns <= time_ns - board.epoch_ns < fault.end_ns:
            return fault
    return NULL


cdef int64_t fault_over_ns(FaultKind kind, int64_t time_ns) noexcept nogil:
    """When a fault that is present at `time_ns` ends, or else `time_ns` itself."""
    cdef Fault* fault = fault_at(kind, time_ns)
    return board.epoch_ns + fault.end_ns if fault else time_ns


cdef double slowdown(FaultKind kind, int64_t time_ns) noexcept nogil:
    cdef Fault* fault = fault_at(kind, time_ns)
    return fault.value if fault else 1.0


cdef uint64_t random_bits() noexcept nogil:
    """SplitMix64."""
    board.random_state += 0x9E3779B97F4A7C15ULL
    cdef uint64_t bits = board.random_state
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL
    return bits ^ (bits >> 31)


cdef bint await_light(int64_t frame, int64_t due_ns) noexcept nogil:
    """Hold the command up if the simulator has fallen behind, rather than serve it old light."""
    global light_failed
    if frame < load_acquire(&board.light_frames, ACQUIRE):
        return True
    board.counters.light_waits += 1
    cdef int64_t deadline_ns = wall_ns(CLOCK_MONOTONIC) + max(due_ns - now_ns(), 0) + board.light.patience_ns
    while frame >= load_acquire(&board.light_frames, ACQUIRE):
        if light_failed or wall_ns(CLOCK_MONOTONIC) > deadline_ns:
            light_failed = True
            return False
        wall_sleep_until(wall_ns(CLOCK_MONOTONIC) + MS)
    return True


cdef double input_volts(int input, int64_t start_ns, int64_t end_ns) noexcept nogil:
    """The mean voltage on an input between two times."""
    cdef int channel = board.wiring.channel_of_input[input]
    cdef const float* ring = <const float*>(board + 1)
    cdef double frames_per_ns = board.light.rate_hz / SECOND, total = 0
    cdef int64_t first = max(0, <int64_t>((start_ns - board.epoch_ns) * frames_per_ns + 0.5))
    cdef int64_t last = max(first, <int64_t>((end_ns - board.epoch_ns) * frames_per_ns - 0.5))
    cdef int64_t frame
    if board.light.precomputed_step:
        first = last = precomputed_index() * board.light.precomputed_step % board.light_frames
    if channel < 0 or not await_light(last, end_ns):
        return 0
    cdef int frame_floats = board.light.layers * board.wiring.channels
    for frame in range(first, last + 1):
        total += switched_volts(ring + frame % board.light.capacity * frame_floats + channel)
    return total / (last + 1 - first)


cdef int quantise(double counts, int lowest, int highest) noexcept nogil:
    return <int>min(max(floor(counts + 0.5), <double>lowest), <double>highest)


cdef uint32_t crc(
    const uint8_t* data, int length, int bits, uint32_t polynomial, uint32_t value
) noexcept nogil:
    """The shift register of the data sheets: most significant bit first, with no final XOR."""
    cdef int index, _bit
    for index in range(length):
        value ^= <uint32_t>data[index] << (bits - 8)
        for _bit in range(8):
            value = (value << 1) ^ (polynomial & -((value >> (bits - 1)) & 1U))
    return value & ((1U << bits) - 1)


cdef void send(uint32_t value, int length) noexcept nogil:
    """Add a big-endian word to the frame that the chip is about to send."""
    cdef int index
    for index in range(length):
        board.frame.miso[board.frame.reply_length + index] = value >> (8 * (length - 1 - index))
    board.frame.reply_length += length


cdef inline int64_t precomputed_index() noexcept nogil:
    return board.counters.conversions_read & (PRECOMPUTED_FRAMES - 1)


cdef void send_samples(void (*encode)() noexcept nogil) noexcept nogil:
    """Have the chip encode a frame of samples, unless that frame is precomputed."""
    cdef Precomputed* kept = &precomputed[precomputed_index()]
    board.frame.reply_length = 0
    if not board.light.precomputed_step:
        encode()
    elif kept.setup_number == board.setup_number:
        board.frame.reply_length = kept.length
        memcpy(board.frame.miso, kept.miso, PRECOMPUTED_BYTES)
    else:
        kept.setup_number = board.setup_number
        encode()
        kept.length = board.frame.reply_length
        memcpy(kept.miso, board.frame.miso, PRECOMPUTED_BYTES)


cdef void set_ready_pin(bint level, int64_t time_ns) noexcept nogil:
    if level != board.ready_level:
        board.ready_level = level
        queue_edge(level, time_ns)


# For the pins and events that a chip does not have.

cdef void ignore(int64_t time_ns) noexcept nogil:
    pass


cdef void ignore_reset(int64_t time_ns, int64_t held_ns) noexcept nogil:
    pass


cdef int64_t no_edge() noexcept nogil:
    return INT64_MAX
