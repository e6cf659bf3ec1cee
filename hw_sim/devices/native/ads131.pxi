# Texas Instruments ADS131M04 and ADS131M08: free-running on CLKIN, with DRDY and a queue of two samples.

cdef enum:
    ADS_ID = 0x00
    ADS_STATUS = 0x01
    ADS_MODE = 0x02
    ADS_CLOCK = 0x03
    ADS_GAIN = 0x04
    ADS_CFG = 0x06
    ADS_CHANNEL = 0x09  # five registers each: input, offset (two) and gain (two)
    ADS_MAP_CRC = 0x3E

    ADS_LOCKED = 0x8000
    ADS_RESYNCHRONISED = 0x4000
    ADS_INPUT_CRC = 0x1000  # the check in MODE, the error in STATUS
    ADS_ANSI_CRC = 0x0800
    ADS_TIMEOUT = 0x0010
    ADS_DRDY_PULSES = 0x0001
    ADS_TURBO = 0x0020

    ADS_RESET = 0x0011
    ADS_STANDBY = 0x0022
    ADS_WAKEUP = 0x0033
    ADS_LOCK = 0x0555
    ADS_UNLOCK = 0x0655
    ADS_READ = 0xA000
    ADS_WRITE = 0x6000


cdef void use_ads131() noexcept nogil:
    global model
    model = Model(
        spi_modes=1 << 1, max_sclk_hz=25e6, reset_level=False, power_up=ads_power_up, run_until=ads_run_until,
        select=ads_select, shift=ads_shift, deselect=ads_deselect, end_reset=ads_end_reset, convst=ignore,
        next_edge_ns=ads_next_edge_ns,
    )


cdef inline int ads_channels() noexcept nogil:
    return 4 if board.wiring.chip == ADS131M04 else 8


cdef inline int ads_word_bytes() noexcept nogil:
    return min(2 + (board.ads131.registers[ADS_MODE] >> 8 & 3), 4)


cdef double ads_clocks_ns(double clocks, int64_t time_ns) noexcept nogil:
    return clocks * SECOND / board.wiring.clkin_hz * slowdown(SLOW_CLKIN, time_ns)


cdef int ads_clocks_per_sample() noexcept nogil:
    cdef uint16_t clock = board.ads131.registers[ADS_CLOCK]
    return 2 * (64 if clock & ADS_TURBO and ads_channels() == 4 else 128 << (clock >> 2 & 7))


cdef void ads_power_up(int64_t time_ns) noexcept nogil:
    cdef Ads131* chip = &board.ads131
    cdef int input
    memset(chip, 0, sizeof(Ads131))
    chip.registers[ADS_ID] = 0x2005 | ads_channels() << 8
    chip.registers[ADS_MODE] = 0x0510
    chip.registers[ADS_CLOCK] = ((1 << ads_channels()) - 1) << 8 | 0x0E
    chip.registers[ADS_CFG] = 0x0600
    for input in range(ads_channels()):
        chip.registers[ADS_CHANNEL + 5 * input + 3] = 0x8000
    chip.reply = 0xFF20 | ads_channels()
    board.deaf_until_ns = time_ns + 5 * US
    ads_restart(time_ns)


cdef void ads_restart(int64_t time_ns) noexcept nogil:
    cdef Ads131* chip = &board.ads131
    chip.queued = 0
    chip.synchronised_ns = chip.next_ns = time_ns
    ads_schedule_conversion()
    set_ready_pin(True, time_ns)


cdef void ads_end_reset(int64_t time_ns, int64_t held_ns) noexcept nogil:
    if held_ns >= ads_clocks_ns(2048, time_ns):
        reset_chip(time_ns)
    else:
        board.ads131.flags |= ADS_RESYNCHRONISED
        ads_restart(time_ns)


cdef void ads_schedule_conversion() noexcept nogil:
    cdef Ads131* chip = &board.ads131
    cdef double period_ns = ads_clocks_ns(ads_clocks_per_sample(), chip.next_ns) + chip.next_fraction_ns
    chip.next_ns += <int64_t>period_ns
    chip.next_fraction_ns = period_ns - <int64_t>period_ns


cdef bint ads_converts() noexcept nogil:
    return not board.in_reset and not board.ads131.standby and board.ads131.registers[ADS_CLOCK] >> 8


cdef void ads_convert() noexcept nogil:
    cdef Ads131* chip = &board.ads131
    cdef int64_t time_ns = chip.next_ns
    if chip.queued == 2:
        chip.queue_ns[0] = chip.queue_ns[1]
        chip.queued = 1
    chip.queue_ns[chip.queued] = time_ns
    chip.queued += 1
    board.counters.conversions += 1
    set_ready_pin(True, time_ns - US)
    if not chip.sending_samples and not fault_at(STUCK_DRDY, time_ns):
        set_ready_pin(False, time_ns)
        if chip.registers[ADS_MODE] & ADS_DRDY_PULSES:
            set_ready_pin(True, time_ns + <int64_t>ads_clocks_ns(4, time_ns))
    ads_schedule_conversion()


cdef void ads_run_until(int64_t time_ns) noexcept nogil:
    cdef Ads131* chip = &board.ads131
    if not ads_converts():
        return
    if not board.light.precomputed_step:
        while chip.next_ns <= time_ns:
            ads_convert()
    elif not board.frame.selected and (not chip.queued or time_ns >= chip.precomputed_due_ns):
        # The next sample is ready as soon as the last is read, or once it is plain that it will not be.
        chip.precomputed_due_ns = time_ns + 10 * MS
        chip.next_ns = max(chip.next_ns, time_ns)
        ads_convert()


cdef int64_t ads_next_edge_ns() noexcept nogil:
    if not ads_converts():
        return INT64_MAX
    if board.light.precomputed_step:
        return board.ads131.precomputed_due_ns if board.ads131.queued else board.epoch_ns
    return fault_over_ns(STUCK_DRDY, board.ads131.next_ns)


cdef int ads_code(int input, int64_t time_ns) noexcept nogil:
    cdef Ads131* chip = &board.ads131
    cdef const uint16_t* own = chip.registers + ADS_CHANNEL + 5 * input
    cdef int gain = 1 << (chip.registers[ADS_GAIN + input // 4] >> (4 * (input & 3)) & 7)
    cdef int64_t period_ns = <int64_t>ads_clocks_ns(ads_clocks_per_sample(), time_ns)
    cdef double share = 0  # of full scale
    if not time_ns or not chip.registers[ADS_CLOCK] >> (8 + input) & 1:
        return 0
    if own[0] & 3 == 0:
        share = input_volts(input, time_ns - period_ns, time_ns) * gain / 1.2
    elif own[0] & 2:
        share = (-2.0 if own[0] & 1 else 2.0) / 15
    # Until the filter has settled its output is too low, and nothing says so.
    cdef double settling_ns = ads_clocks_ns(600 + ads_clocks_per_sample(), time_ns)
    if time_ns > chip.synchronised_ns and not board.light.precomputed_step:
        share *= min((time_ns - chip.synchronised_ns) / settling_ns, 1.0)
    cdef int offset = <int>(<uint32_t>own[1] << 16 | own[2]) >> 8
    cdef double calibration = (own[3] << 8 | own[4] >> 8) / 8388608.0
    return quantise((share * 8388608 - offset) * calibration, -8388608, 8388607)


cdef uint16_t ads_register(int address) noexcept nogil:
    cdef Ads131* chip = &board.ads131
    cdef uint16_t status
    if address != ADS_STATUS:
        return chip.registers[address] if address < 64 else 0
    status = chip.flags | chip.registers[ADS_MODE] & 0x0F00
    chip.flags &= ADS_LOCKED
    return status | (chip.registers[ADS_CLOCK] >> 8 if chip.queued else 0)


cdef void ads_send_item(uint16_t item) noexcept nogil:
    send(<uint32_t>item << (8 * ads_word_bytes() - 16), ads_word_bytes())


cdef uint16_t ads_crc(const uint8_t* data, int length) noexcept nogil:
    cdef bint ansi = board.ads131.registers[ADS_MODE] & ADS_ANSI_CRC
    return crc(data, length, 16, 0x8005 if ansi else 0x1021, 0xFFFF)


cdef void ads_encode() noexcept nogil:
    cdef Ads131* chip = &board.ads131
    cdef int word_length = chip.registers[ADS_MODE] >> 8 & 3, input, code
    ads_send_item(ads_register(ADS_STATUS) if chip.reply_is_status else chip.reply)
    for input in range(ads_channels()):
        code = ads_code(input, chip.queue_ns[0] if chip.queued else chip.sent_ns)
        send(code >> 8 if word_length == 0 else code * 256 if word_length == 2 else code, ads_word_bytes())
    ads_send_item(ads_crc(board.frame.miso, board.frame.reply_length))


cdef void ads_select(int64_t time_ns) noexcept nogil:
    cdef Ads131* chip = &board.ads131
    cdef int index
    chip.sending_samples = chip.read_count == 0
    if not chip.sending_samples:
        ads_send_item(chip.reply)
        for index in range(chip.read_count):
            ads_send_item(ads_register(chip.read_address + index))
        ads_send_item(ads_crc(board.frame.miso, board.frame.reply_length))
    elif chip.reply_is_status and chip.queued and not chip.flags:
        send_samples(ads_encode)
    else:
        ads_encode()


cdef void ads_shift(int first, int64_t start_ns, int64_t end_ns) noexcept nogil:
    """A sample leaves the queue once its last channel is out, so a short frame repeats it."""
    cdef Ads131* chip = &board.ads131
    cdef int data_bytes = (1 + ads_channels()) * ads_word_bytes()
    if chip.sending_samples and chip.queued and first < data_bytes <= board.frame.length:
        chip.sent_ns = chip.queue_ns[0]
        chip.queue_ns[0] = chip.queue_ns[1]
        chip.queued -= 1
        count_conversion_read(chip.sent_ns)
        set_ready_pin(True, start_ns)
        # With a second sample queued, DRDY only pulses high (SBAS890D, figure 8-21).
        if chip.queued and not fault_at(STUCK_DRDY, end_ns):
            set_ready_pin(False, end_ns)


cdef inline uint16_t ads_received(int word, int word_bytes) noexcept nogil:
    return board.frame.mosi[word * word_bytes] << 8 | board.frame.mosi[word * word_bytes + 1]


cdef void ads_deselect(int64_t time_ns) noexcept nogil:
    cdef Ads131* chip = &board.ads131
    cdef uint16_t mode = chip.registers[ADS_MODE]
    cdef int word_bytes = ads_word_bytes(), words = board.frame.length // word_bytes
    chip.sending_samples = False
    if not words:
        return
    chip.reply_is_status = True
    chip.read_count = 0
    if mode & ADS_TIMEOUT and time_ns - board.frame.start_ns > ads_clocks_ns(32768, time_ns):
        return
    cdef uint16_t command = ads_received(0, word_bytes)
    cdef bint writes = command & 0xE000 == ADS_WRITE
    cdef int checked = 2 + (command & 0x7F) if writes else 1
    cdef bint intact = not mode & ADS_INPUT_CRC or (
        words > checked
        and ads_received(checked, word_bytes) == ads_crc(board.frame.mosi, checked * word_bytes)
    )
    # A write takes effect even if its CRC is wrong.
    if command and (intact or writes):
        board.setup_number += 1
        ads_obey(command, words, time_ns)
    if not intact:
        chip.flags |= ADS_INPUT_CRC
        chip.reply_is_status = True


cdef void ads_obey(uint16_t command, int words, int64_t time_ns) noexcept nogil:
    cdef Ads131* chip = &board.ads131
    cdef int address = command >> 7 & 0x3F, count = (command & 0x7F) + 1
    chip.reply = command
    if command & 0xE000 == ADS_READ:
        chip.reply = ads_register(address) if count == 1 else command | 0xE000
        chip.read_address = address
        chip.read_count = 0 if count == 1 else count
    elif command == ADS_UNLOCK:
        chip.flags &= ~ADS_LOCKED
    elif chip.flags & ADS_LOCKED:
        return
    elif command & 0xE000 == ADS_WRITE and words > 1:
        count = min(count, words - 1)
        ads_write(address, count, time_ns)
        chip.reply = 0x4000 | address << 7 | (count - 1)
    elif command == ADS_RESET:
        if words >= ads_channels() + 2:
            reset_chip(time_ns)
    elif command == ADS_LOCK:
        chip.flags |= ADS_LOCKED
    elif command == ADS_STANDBY:
        chip.standby = True
    elif command == ADS_WAKEUP:
        if chip.standby:
            chip.standby = False
            ads_restart(time_ns)
    else:
        return
    chip.reply_is_status = False


cdef void ads_write(int first, int count, int64_t time_ns) noexcept nogil:
    cdef Ads131* chip = &board.ads131
    cdef int word_bytes = ads_word_bytes(), address
    cdef uint16_t value
    cdef bint changed
    for address in range(max(first, <int>ADS_MODE), min(first + count, <int>ADS_MAP_CRC)):
        value = ads_received(1 + address - first, word_bytes)
        if address == ADS_CLOCK:
            value &= ((1 << ads_channels()) - 1) << 8 | 0xFF
        changed = value != chip.registers[address]
        chip.registers[address] = value
        if changed and address == ADS_CLOCK:
            ads_restart(time_ns)
        elif changed and ADS_GAIN <= address < ADS_CFG:
            chip.synchronised_ns = time_ns
