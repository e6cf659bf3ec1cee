# Version 2 of the GPIO character device: chip and line information, line requests and edge events.
#
# A line request's descriptor is a timerfd, set for the next edge on BUSY or DRDY. The kernel's own
# poll, ppoll, select and epoll therefore work on it, and only `read` has to be replaced.

cdef struct Request:
    int fd
    int chip
    int count
    unsigned int queue_capacity
    int64_t wake_up_ns
    uint32_t offsets[64]


# This process's request for edges on the ready pin, if it has one.
cdef Request* watcher


cdef inline Line* ready_line() noexcept nogil:
    return &board.lines[HEADER][board.wiring.ready_line]


cdef void queue_edge(bint level, int64_t time_ns) noexcept nogil:
    cdef EdgeQueue* queue = &board.queue
    if board.wiring.ready_line < 0:
        return
    cdef uint64_t flags = ready_line().flags
    cdef bint rising = level != (flags & LINE_ACTIVE_LOW != 0)
    if not flags & (LINE_EDGE_RISING if rising else LINE_EDGE_FALLING):
        return
    # As in the kernel, a full queue loses its oldest event, which shows in the sequence numbers.
    if queue.count == queue.capacity:
        queue.oldest += 1
        queue.count -= 1
        board.counters.edges_dropped += 1
    queue.numbered += 1
    queue.edges[(queue.oldest + queue.count) % MAX_EDGES] = Edge(time_ns, rising, queue.numbered)
    queue.count += 1
    board.counters.edges += 1


cdef int64_t next_event_ns() noexcept nogil:
    if not board.queue.count:
        return model.next_edge_ns()
    if board.light.precomputed_step:
        return board.epoch_ns
    return board.queue.edges[board.queue.oldest % MAX_EDGES].time_ns


cdef void set_wake_up(Request* request, int64_t time_ns) noexcept nogil:
    cdef itimerspec timer
    memset(&timer, 0, sizeof(timer))
    if time_ns != INT64_MAX:
        set_timespec(&timer.it_value, time_ns)
    timerfd_settime(request.fd, TFD_TIMER_ABSTIME, &timer, NULL)
    request.wake_up_ns = time_ns


cdef void schedule_wake_up() noexcept nogil:
    if not watcher or virtual_time:
        return
    cdef int64_t time_ns = next_event_ns()
    # A timer that has run out stays readable, so one past time is as good as another.
    if time_ns != watcher.wake_up_ns and max(time_ns, watcher.wake_up_ns) > now_ns():
        set_wake_up(watcher, time_ns)


cdef int take_events(gpio_v2_line_event* events, int room) noexcept nogil:
    cdef EdgeQueue* queue = &board.queue
    cdef int taken = 0
    cdef Edge* edge
    cdef int64_t present_ns = now_ns(), clock_offset_ns = 0
    if ready_line().flags & LINE_CLOCK_REALTIME:
        clock_offset_ns = wall_ns(CLOCK_REALTIME) - present_ns
    while taken < room and queue.count and next_event_ns() <= present_ns:
        edge = &queue.edges[queue.oldest % MAX_EDGES]
        memset(&events[taken], 0, sizeof(gpio_v2_line_event))
        events[taken].timestamp_ns = edge.time_ns + clock_offset_ns
        events[taken].id = GPIO_V2_LINE_EVENT_RISING_EDGE if edge.rising else GPIO_V2_LINE_EVENT_FALLING_EDGE
        events[taken].offset = board.wiring.ready_line
        events[taken].seqno = events[taken].line_seqno = edge.number
        queue.oldest += 1
        queue.count -= 1
        taken += 1
    return taken


cdef int read_events(Request* request, void* buffer, size_t length) noexcept nogil:
    cdef pollfd waiting = pollfd(request.fd, POLLIN, 0)
    cdef int room = min(length // sizeof(gpio_v2_line_event), <size_t>MAX_EDGES), taken
    if not room:
        return -EINVAL
    while True:
        enter()
        taken = take_events(<gpio_v2_line_event*>buffer, room) if request == watcher else 0
        leave()
        if taken:
            return taken * sizeof(gpio_v2_line_event)
        if fcntl(request.fd, F_GETFL) & O_NONBLOCK:
            return -EAGAIN
        if wrap_poll(&waiting, 1, -1) < 0:
            return -errno


cdef void drive_line(int chip, int offset, bint level, int64_t time_ns) noexcept nogil:
    cdef bint rises = level and not board.lines[chip][offset].level
    cdef bint changes = level != board.lines[chip][offset].level
    board.lines[chip][offset].level = level
    if chip != HEADER:
        return
    if changes:
        switch_wet_end(offset, level, time_ns)
    if offset == board.wiring.convst_line and rises:
        model.convst(time_ns)
    elif offset == board.wiring.reset_line and board.in_reset != (level == model.reset_level):
        board.in_reset = not board.in_reset
        if board.in_reset:
            board.reset_since_ns = time_ns
        else:
            model.end_reset(time_ns, time_ns - board.reset_since_ns)


cdef void float_line(int chip, int offset, int64_t time_ns) noexcept nogil:
    """Undriven, the reset pin is pulled to its idle level and every other line low."""
    drive_line(chip, offset, offset == board.wiring.reset_line and not model.reset_level, time_ns)


cdef bint line_level(int chip, int offset, int64_t time_ns) noexcept nogil:
    cdef Line* line = &board.lines[chip][offset]
    if line.flags & LINE_OUTPUT:
        return line.level
    if chip == HEADER and offset == board.wiring.ready_line:
        return board.ready_level or fault_at(STUCK_BUSY, time_ns) or fault_at(STUCK_DRDY, time_ns)
    if chip == HEADER and plate_homed_by(offset):
        return home_level(plate_homed_by(offset))
    return line.flags & LINE_PULL_UP != 0


cdef bint kernel_holds(int chip, int offset) noexcept nogil:
    return chip == HEADER and offset in (board.host.chip_select_lines[0], board.host.chip_select_lines[1])


cdef bint has_ended(int process_or_thread) noexcept nogil:
    return kill(process_or_thread, 0) and errno == ESRCH


cdef bint line_in_use(int chip, int offset) noexcept nogil:
    cdef int pid = board.lines[chip][offset].owner_pid
    # A process that has ended holds no lines.
    return kernel_holds(chip, offset) or (pid and not has_ended(pid))


cdef const gpio_v2_line_attribute* attribute(
    const gpio_v2_line_config* config, uint32_t id, int index
) noexcept nogil:
    cdef uint32_t number
    for number in range(config.num_attrs):
        if config.attrs[number].attr.id == id and config.attrs[number].mask >> index & 1:
            return &config.attrs[number].attr
    return NULL


cdef uint64_t wanted_flags(const gpio_v2_line_config* config, int index) noexcept nogil:
    cdef const gpio_v2_line_attribute* own = attribute(config, GPIO_V2_LINE_ATTR_ID_FLAGS, index)
    return own.flags if own else config.flags


cdef bint config_is_valid(const gpio_v2_line_config* config, int count) noexcept nogil:
    cdef uint64_t flags
    cdef int index
    if config.num_attrs > GPIO_V2_LINE_NUM_ATTRS_MAX:
        return False
    for index in range(count):
        flags = wanted_flags(config, index)
        if flags & LINE_INPUT and flags & LINE_OUTPUT:
            return False
        if flags & (LINE_EDGE_RISING | LINE_EDGE_FALLING) and not flags & LINE_INPUT:
            return False
    return True


cdef void configure_lines(
    Request* request, const gpio_v2_line_config* config, int64_t time_ns
) noexcept nogil:
    global watcher
    cdef const gpio_v2_line_attribute* values
    cdef uint64_t flags
    cdef int index, offset
    cdef bint active
    for index in range(request.count):
        offset = request.offsets[index]
        flags = wanted_flags(config, index)
        if not flags & (LINE_INPUT | LINE_OUTPUT):
            continue
        board.lines[request.chip][offset].flags = flags
        if flags & LINE_OUTPUT:
            values = attribute(config, GPIO_V2_LINE_ATTR_ID_OUTPUT_VALUES, index)
            active = values != NULL and values.values >> index & 1
            drive_line(request.chip, offset, active != (flags & LINE_ACTIVE_LOW != 0), time_ns)
        else:
            float_line(request.chip, offset, time_ns)
        if request.chip == HEADER and offset == board.wiring.ready_line:
            if flags & (LINE_EDGE_RISING | LINE_EDGE_FALLING):
                watcher = request
                board.queue.capacity = request.queue_capacity
            elif watcher == request:
                watcher = NULL
                set_wake_up(request, INT64_MAX)


cdef int request_lines(int chip, gpio_v2_line_request* wanted, int64_t time_ns) noexcept nogil:
    cdef Line* line
    cdef uint32_t index
    if not 0 < wanted.num_lines <= GPIO_V2_LINES_MAX or not config_is_valid(&wanted.config, wanted.num_lines):
        return -EINVAL
    for index in range(wanted.num_lines):
        if wanted.offsets[index] >= <uint32_t>board.host.gpiochip_lines[chip]:
            return -EINVAL
        if line_in_use(chip, wanted.offsets[index]):
            return -EBUSY
    cdef Request* request = new_request()
    if not request:
        return -EMFILE
    request.chip = chip
    request.count = wanted.num_lines
    request.wake_up_ns = INT64_MAX
    request.queue_capacity = 2
    cdef uint32_t events = wanted.event_buffer_size or 16 * wanted.num_lines
    while request.queue_capacity < min(events, <uint32_t>MAX_EDGES):
        request.queue_capacity *= 2
    for index in range(wanted.num_lines):
        request.offsets[index] = wanted.offsets[index]
        line = &board.lines[chip][wanted.offsets[index]]
        line.owner_pid = getpid()
        line.flags = LINE_INPUT
        memcpy(line.consumer, wanted.consumer, sizeof(line.consumer) - 1)
        if chip == HEADER and line == ready_line():
            board.queue.count = board.queue.numbered = 0
    configure_lines(request, &wanted.config, time_ns)
    wanted.fd = request.fd
    return 0


cdef void release_lines(Request* request) noexcept nogil:
    global watcher
    cdef int64_t time_ns = enter()
    cdef Line* line
    cdef int index
    if watcher == request:
        watcher = NULL
    for index in range(request.count):
        line = &board.lines[request.chip][request.offsets[index]]
        # A forked child closes its copy of the descriptor, but the lines remain its parent's.
        if line.owner_pid == getpid():
            line.owner_pid = line.flags = 0
            # An output may stay as it was left, so a program must not count on this to switch off.
            if request.chip != HEADER or not board.wet_end.roles[request.offsets[index]]:
                float_line(request.chip, request.offsets[index], time_ns)
    leave()


cdef int describe_line(int chip, gpio_v2_line_info* info) noexcept nogil:
    cdef uint32_t offset = info.offset
    if offset >= <uint32_t>board.host.gpiochip_lines[chip]:
        return -EINVAL
    memset(info, 0, sizeof(gpio_v2_line_info))
    info.offset = offset
    info.flags = LINE_INPUT
    if chip == HEADER:
        snprintf(info.name, sizeof(info.name), "GPIO%u", offset)
    if kernel_holds(chip, offset):
        info.flags = LINE_USED | LINE_OUTPUT | LINE_ACTIVE_LOW
        strcpy(info.consumer, "spi0 CS")
    elif line_in_use(chip, offset):
        info.flags = LINE_USED | board.lines[chip][offset].flags
        strcpy(info.consumer, board.lines[chip][offset].consumer)
    return 0


cdef int gpiochip_ioctl(int chip, uint32_t code, void* argument, int64_t time_ns) noexcept nogil:
    cdef gpiochip_info* info = <gpiochip_info*>argument
    if code == GPIO_GET_CHIPINFO_IOCTL:
        memset(info, 0, sizeof(gpiochip_info))
        snprintf(info.name, sizeof(info.name), "gpiochip%d", board.host.gpiochip_numbers[chip])
        strcpy(info.label, board.gpiochip_labels[chip])
        info.lines = board.host.gpiochip_lines[chip]
        return 0
    if code == GPIO_V2_GET_LINEINFO_IOCTL:
        return describe_line(chip, <gpio_v2_line_info*>argument)
    if code == GPIO_V2_GET_LINE_IOCTL:
        return request_lines(chip, <gpio_v2_line_request*>argument, time_ns)
    return -EINVAL


cdef int request_ioctl(Request* request, uint32_t code, void* argument, int64_t time_ns) noexcept nogil:
    cdef gpio_v2_line_values* values = <gpio_v2_line_values*>argument
    cdef uint64_t flags, bits = 0
    cdef int index, offset
    cdef bint inverted
    if code == GPIO_V2_LINE_SET_CONFIG_IOCTL:
        if not config_is_valid(<gpio_v2_line_config*>argument, request.count):
            return -EINVAL
        configure_lines(request, <gpio_v2_line_config*>argument, time_ns)
        return 0
    if code != GPIO_V2_LINE_GET_VALUES_IOCTL and code != GPIO_V2_LINE_SET_VALUES_IOCTL or not values.mask:
        return -EINVAL
    for index in range(request.count):
        if not values.mask >> index & 1:
            continue
        offset = request.offsets[index]
        flags = board.lines[request.chip][offset].flags
        inverted = flags & LINE_ACTIVE_LOW != 0
        if code == GPIO_V2_LINE_GET_VALUES_IOCTL:
            bits |= <uint64_t>(line_level(request.chip, offset, time_ns) != inverted) << index
        elif flags & LINE_OUTPUT:
            drive_line(request.chip, offset, <bint>(values.bits >> index & 1) != inverted, time_ns)
        else:
            return -EPERM
    if code == GPIO_V2_LINE_GET_VALUES_IOCTL:
        values.bits = bits
    return 0
