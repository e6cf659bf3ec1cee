# The board's clock: CLOCK_MONOTONIC, or virtual time in its place.
#
# Virtual time passes only by what the thread that last used a device does: its transfers, its sleeps,
# its waits for an edge and its reads of the clock. While the machine stalls that thread, time stands
# still. It never runs ahead of the wall clock, so other threads have at least the time they would have had.

cdef enum:
    US = 1000
    MS = 1000000
    SECOND = 1000000000
    # A read of the virtual clock takes time, or a loop that spins on it would never end.
    OWNER_READ_NS = 250
    OTHER_READ_NS = 1
    # Short waits are gathered into one real sleep.
    PACING_NS = 2 * MS


cdef int64_t to_ns(const timespec* time) noexcept nogil:
    return <int64_t>time.tv_sec * SECOND + time.tv_nsec


cdef void set_timespec(timespec* time, int64_t time_ns) noexcept nogil:
    time.tv_sec = time_ns // SECOND
    time.tv_nsec = time_ns % SECOND


cdef int64_t wall_ns(int clock) noexcept nogil:
    cdef timespec time
    real.clock_gettime(clock, &time)
    return to_ns(&time)


cdef int wall_sleep_until(int64_t time_ns) noexcept nogil:
    cdef timespec time
    set_timespec(&time, time_ns)
    return real.clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL)


cdef inline bint is_virtual() noexcept nogil:
    libc()
    return virtual_time and map_board()


cdef int64_t now_ns() noexcept nogil:
    return load_acquire(&board.virtual_ns, ACQUIRE) if virtual_time else wall_ns(CLOCK_MONOTONIC)


cdef int advance_to(int64_t time_ns) noexcept nogil:
    """Move virtual time on. Returns EINTR, with the clock unmoved, if a signal comes first."""
    cdef int64_t present_ns = wall_ns(CLOCK_MONOTONIC)
    board.lag_ns = max(board.lag_ns, present_ns - max(time_ns, now_ns()))
    if time_ns + board.lag_ns - present_ns > PACING_NS and wall_sleep_until(time_ns + board.lag_ns):
        return EINTR
    atomic_add(&board.virtual_ns, max(time_ns - now_ns(), 0), RELEASE)
    return 0


cdef void sleep_until(int64_t time_ns) noexcept nogil:
    while now_ns() < time_ns:
        if virtual_time:
            advance_to(time_ns)
        else:
            wall_sleep_until(time_ns)


cdef void wait_until(int64_t time_ns) noexcept nogil:
    # A real sleep overshoots by the timer's slack of 50 us and more, so the last stretch is spun.
    sleep_until(time_ns if virtual_time else time_ns - 100 * US)
    while now_ns() < time_ns:
        pass


cdef int virtual_sleep_until(int64_t time_ns) noexcept nogil:
    """A sleep of the command's own. The clock passes to the sleeper if its owner has ended."""
    if not board.clock_owner or has_ended(board.clock_owner):
        board.clock_owner = thread_id()
    if board.clock_owner == thread_id():
        return advance_to(time_ns)
    return wall_sleep_until(time_ns - now_ns() + wall_ns(CLOCK_MONOTONIC))


cdef const timespec* on_wall_clock(const timespec* deadline, timespec* moved) noexcept nogil:
    """The kernel's deadline for a lock. One from CLOCK_REALTIME, decades from any uptime, is left alone."""
    if not is_virtual() or deadline.tv_sec > 1_000_000_000:
        return deadline
    set_timespec(moved, to_ns(deadline) - now_ns() + wall_ns(CLOCK_MONOTONIC))
    return moved


cdef public int wrap_clock_gettime(int clock, timespec* time) noexcept nogil:
    if not is_virtual() or clock != CLOCK_MONOTONIC:
        return real.clock_gettime(clock, time)
    cdef int64_t cost_ns = OWNER_READ_NS if board.clock_owner == thread_id() else OTHER_READ_NS
    set_timespec(time, atomic_add(&board.virtual_ns, cost_ns, RELEASE))
    return 0


cdef public int wrap_clock_nanosleep(
    int clock, int flags, const timespec* time, timespec* left
) noexcept nogil:
    if not is_virtual() or clock != CLOCK_MONOTONIC or not flags & TIMER_ABSTIME:
        return real.clock_nanosleep(clock, flags, time, left)
    return virtual_sleep_until(to_ns(time))


cdef public int wrap_select(int count, void* reads, void* writes, void* errors, timeval* wait) noexcept nogil:
    # With no descriptors, this is how Python sleeps before 3.11.
    if not is_virtual() or count or not wait:
        return real.select(count, reads, writes, errors, wait)
    return with_errno(-virtual_sleep_until(now_ns() + <int64_t>wait.tv_sec * SECOND + wait.tv_usec * US))


cdef public int wrap_poll(pollfd* watched, unsigned long count, int timeout_ms) noexcept nogil:
    if not is_virtual():
        return real.poll(watched, count, timeout_ms)
    cdef int64_t deadline_ns = INT64_MAX if timeout_ms < 0 else now_ns() + <int64_t>timeout_ms * MS
    if count == 1 and watcher and watched.fd == watcher.fd:
        return with_errno(await_virtual_edge(watched, deadline_ns))
    cdef int ready = real.poll(watched, count, timeout_ms)
    # A main thread waits here for the thread that it has started to take over the devices.
    if ready == 0 and board.clock_owner == thread_id() != getpid():
        advance_to(deadline_ns)
    return ready


cdef int await_virtual_edge(pollfd* watched, int64_t deadline_ns) noexcept nogil:
    cdef int64_t present_ns, edge_ns
    while True:
        present_ns = enter()
        edge_ns = next_event_ns()
        watched.revents = POLLIN if board.queue.count and edge_ns <= present_ns else 0
        leave()
        if watched.revents or present_ns >= deadline_ns:
            return watched.revents != 0
        if advance_to(min(max(edge_ns, present_ns + 1), deadline_ns, present_ns + SECOND)):
            return -EINTR


cdef public int wrap_sem_clockwait(void* semaphore, int clock, const timespec* deadline) noexcept nogil:
    cdef timespec moved
    return libc().sem_clockwait(semaphore, clock, on_wall_clock(deadline, &moved))


cdef public int wrap_cond_timedwait(void* condition, void* mutex, const timespec* deadline) noexcept nogil:
    cdef timespec moved
    return libc().cond_timedwait(condition, mutex, on_wall_clock(deadline, &moved))
