# Linux's spidev driver and the wires to the chip: limits, bus time, SPI modes and faults.

cdef enum:
    DMA_ALIGNMENT = 128  # on arm64


cdef int spi_ioctl(uint32_t request, void* argument) noexcept nogil:
    """Like every handler here, return what the kernel would: a count, or a negated error number."""
    cdef uint32_t size = _IOC_SIZE(request)
    if request & ~(size << 16) != SPI_IOC_MESSAGE(0):
        return spi_setting(request, argument) if argument else -EFAULT
    if size % sizeof(spi_ioc_transfer):
        return -EINVAL
    # The size of 512 transfers overflows its field to 0, and the kernel then reports success.
    if size == 0:
        board.counters.messages_refused += 1
        return 0
    return spi_message(<spi_ioc_transfer*>argument, size // sizeof(spi_ioc_transfer)) if argument else -EFAULT


cdef int spi_setting(uint32_t request, void* argument) noexcept nogil:
    cdef uint8_t* byte = <uint8_t*>argument
    cdef uint32_t* word = <uint32_t*>argument
    cdef uint32_t mode
    if request == SPI_IOC_RD_MODE:
        byte[0] = board.spi_mode
    elif request == SPI_IOC_RD_MODE32:
        word[0] = board.spi_mode
    elif request == SPI_IOC_WR_MODE or request == SPI_IOC_WR_MODE32:
        mode = byte[0] if request == SPI_IOC_WR_MODE else word[0]
        if mode & ~(3 | SPI_CS_HIGH | SPI_NO_CS):
            return -EINVAL
        board.spi_mode = mode
    elif request == SPI_IOC_RD_LSB_FIRST:
        byte[0] = 0
    elif request == SPI_IOC_WR_LSB_FIRST:
        return -EINVAL if byte[0] else 0
    elif request == SPI_IOC_RD_BITS_PER_WORD:
        byte[0] = 8
    elif request == SPI_IOC_WR_BITS_PER_WORD:
        return 0 if byte[0] in (0, 8) else -EINVAL
    elif request == SPI_IOC_RD_MAX_SPEED_HZ:
        word[0] = board.spi_hz
    elif request == SPI_IOC_WR_MAX_SPEED_HZ:
        if not word[0]:
            return -EINVAL
        board.spi_hz = word[0]
    else:
        return -ENOTTY
    return 0


cdef int spi_half_duplex(const void* tx, void* rx, size_t length) noexcept nogil:
    cdef spi_ioc_transfer transfer
    if length > <size_t>board.host.bufsiz:
        board.counters.messages_refused += 1
        return -EMSGSIZE
    memset(&transfer, 0, sizeof(transfer))
    transfer.tx_buf = <uintptr_t>tx
    transfer.rx_buf = <uintptr_t>rx
    transfer.len = length
    return spi_message(&transfer, 1)


cdef int spi_checked_length(const spi_ioc_transfer* transfers, int count) noexcept nogil:
    cdef int64_t total = 0, tx_bytes = 0, rx_bytes = 0, rounded
    cdef int index
    for index in range(count):
        if transfers[index].bits_per_word not in (0, 8):
            return -EINVAL
        rounded = (<int64_t>transfers[index].len + DMA_ALIGNMENT - 1) // DMA_ALIGNMENT * DMA_ALIGNMENT
        total += transfers[index].len
        tx_bytes += rounded if transfers[index].tx_buf else 0
        rx_bytes += rounded if transfers[index].rx_buf else 0
    return -EMSGSIZE if max(tx_bytes, rx_bytes) > board.host.bufsiz or total >> 31 else total


cdef inline int64_t bus_ns(double duration_ns, int64_t time_ns) noexcept nogil:
    return 0 if board.light.precomputed_step else <int64_t>(duration_ns * slowdown(SLOW_BUS, time_ns))


cdef int spi_message(const spi_ioc_transfer* transfers, int count) noexcept nogil:
    cdef int result = spi_checked_length(transfers, count), index
    cdef int64_t time_ns = enter(), stalled_until_ns
    cdef Fault* timeout
    if result < 0:
        board.counters.messages_refused += 1
        leave()
        return result
    board.counters.messages += 1
    time_ns += bus_ns(board.host.call_overhead_ns / 2.0, time_ns)
    for index in range(count):
        stalled_until_ns = fault_over_ns(STALL, time_ns)
        if stalled_until_ns > time_ns:
            leave()
            sleep_until(stalled_until_ns)
            time_ns = enter()
        timeout = fault_at(TIMEOUT, time_ns)
        if timeout:
            spi_deselect(time_ns)
            board.counters.timeouts += 1
            time_ns += <int64_t>(timeout.value * SECOND)
            result = -ETIMEDOUT
            break
        time_ns += bus_ns(board.host.transfer_overhead_ns, time_ns)
        time_ns = spi_transfer(&transfers[index], time_ns)
        # cs_change raises chip select between transfers, but keeps it low after the last.
        if (index == count - 1) != (transfers[index].cs_change != 0):
            spi_deselect(time_ns)
            if index < count - 1:
                time_ns += bus_ns(board.host.cs_change_ns, time_ns)
    time_ns += bus_ns(board.host.call_overhead_ns / 2.0, time_ns)
    leave()
    if not board.light.precomputed_step:
        wait_until(time_ns)
    return -EIO if light_failed else result


cdef double sclk_hz(uint32_t requested_hz, int64_t time_ns) noexcept nogil:
    """The controller divides its clock by an even number, and never runs faster than it was asked to."""
    cdef int64_t wanted_hz = requested_hz if requested_hz else board.spi_hz
    cdef int64_t divisor = (board.host.spi_core_hz + wanted_hz - 1) // wanted_hz
    return <double>board.host.spi_core_hz / (divisor + (divisor & 1)) / slowdown(SLOW_SCLK, time_ns)


cdef int64_t spi_transfer(const spi_ioc_transfer* transfer, int64_t start_ns) noexcept nogil:
    cdef Frame* frame = &board.frame
    cdef const uint8_t* tx = <const uint8_t*><uintptr_t>transfer.tx_buf
    cdef uint8_t* rx = <uint8_t*><uintptr_t>transfer.rx_buf
    cdef double clock_hz = sclk_hz(transfer.speed_hz, start_ns)
    cdef double byte_ns = max(8e9 / clock_hz, <double>board.host.least_byte_ns)
    cdef int64_t end_ns = start_ns + bus_ns(byte_ns * transfer.len, start_ns)
    cdef bint wrong_mode = not model.spi_modes >> (board.spi_mode & 3) & 1
    run_until(start_ns)
    if not frame.selected:
        spi_select(start_ns)

    cdef int first = frame.length, kept = min(<int64_t>transfer.len, FRAME_BYTES - first)
    frame.length += kept
    if tx:
        memcpy(frame.mosi + first, tx, kept)
    else:
        memset(frame.mosi + first, 0, kept)
    if wrong_mode:
        delay_one_bit(frame.mosi + first, kept)
    if spi_heard():
        model.shift(first, start_ns, end_ns)
    frame.misclocked |= wrong_mode or clock_hz > model.max_sclk_hz
    if rx:
        memset(rx, 0, transfer.len)
        memcpy(rx, frame.miso + first, max(min(kept, frame.reply_length - first), 0))
        if frame.misclocked:
            delay_one_bit(rx, transfer.len)
        if board.fault_count:
            spoil_miso(rx, transfer.len, start_ns)
    end_ns += bus_ns(transfer.delay_usecs * US, end_ns)
    run_until(end_ns)
    return end_ns


cdef inline bint spi_heard() noexcept nogil:
    return chip_listens(board.frame.start_ns) and not board.spi_mode & (SPI_CS_HIGH | SPI_NO_CS)


cdef void spi_select(int64_t time_ns) noexcept nogil:
    cdef Frame* frame = &board.frame
    frame.selected = True
    frame.corrupted = frame.misclocked = False
    frame.length = frame.reply_length = 0
    frame.start_ns = time_ns
    if spi_heard():
        model.select(time_ns)


cdef void spi_deselect(int64_t time_ns) noexcept nogil:
    cdef Frame* frame = &board.frame
    if not frame.selected:
        return
    frame.selected = False
    board.counters.frames += 1
    board.counters.frames_corrupted += frame.corrupted
    board.counters.frames_misclocked += frame.misclocked
    if spi_heard():
        model.deselect(time_ns)
        if board.wiring.convst_line < 0:
            model.convst(time_ns)


cdef void delay_one_bit(uint8_t* data, int length) noexcept nogil:
    """What a receiver gets when it samples before the line has changed."""
    cdef int index
    for index in range(length - 1, -1, -1):
        data[index] = data[index] >> 1 | (data[index - 1] << 7 if index else 0)


cdef void spoil_miso(uint8_t* rx, int length, int64_t time_ns) noexcept nogil:
    cdef Fault* errors = fault_at(BIT_ERRORS, time_ns)
    cdef bint high = fault_at(MISO_HIGH, time_ns) != NULL
    cdef double bit = -1
    if high or fault_at(MISO_LOW, time_ns):
        memset(rx, 0xFF if high else 0, length)
        board.frame.corrupted = True
        return
    while errors:
        # The distance between independent errors is geometric.
        bit += 1 + floor(log(((random_bits() >> 11) + 1) / 9007199254740992.0) / log1p(-errors.value))
        if bit >= 8.0 * length:
            return
        rx[<int64_t>bit >> 3] ^= 0x80 >> (<int64_t>bit & 7)
        board.frame.corrupted = True
