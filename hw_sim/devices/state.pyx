"""The simulator's side of the shared board: it sets the board up, supplies light and reads counters."""

import time

from libc.string cimport memcpy, strncpy


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutexattr_t:
        pass
    enum:
        PTHREAD_PROCESS_SHARED
        PTHREAD_MUTEX_ROBUST
    int pthread_mutexattr_init(pthread_mutexattr_t*)
    int pthread_mutexattr_setpshared(pthread_mutexattr_t*, int)
    int pthread_mutexattr_setrobust(pthread_mutexattr_t*, int)
    int pthread_mutex_init(pthread_mutex_t*, pthread_mutexattr_t*)


BOARD_BYTES = sizeof(Board)
FAULT_LIMIT = MAX_FAULTS


cdef class SharedBoard:
    cdef unsigned char[::1] memory
    cdef Board* board

    def __init__(
        self, unsigned char[::1] memory, Wiring wiring, WetEnd wet_end, Host host, Light light, labels,
        uint64_t seed, bint virtual_time,
    ):
        cdef pthread_mutexattr_t attributes
        cdef size_t frame_bytes = light.layers * wiring.channels * sizeof(float)
        if <size_t>memory.shape[0] < sizeof(Board) + light.capacity * frame_bytes:
            raise ValueError("the memory is too small for the board and its light")
        self.memory = memory
        self.board = <Board*>&memory[0]
        self.board.wiring = wiring
        self.board.wet_end = wet_end
        self.board.host = host
        self.board.light = light
        self.board.random_state = seed
        self.board.virtual_ns = time.monotonic_ns() if virtual_time else 0
        for chip in range(GPIOCHIPS):
            strncpy(self.board.gpiochip_labels[chip], labels[chip], 31)
        # Robust, so that a command killed in mid-transfer does not lock out the next.
        pthread_mutexattr_init(&attributes)
        pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED)
        pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST)
        pthread_mutex_init(&self.board.lock, &attributes)

    @property
    def now_ns(self):
        return load_acquire(&self.board.virtual_ns, ACQUIRE) or time.monotonic_ns()

    @property
    def epoch_ns(self):
        return load_acquire(&self.board.epoch_ns, ACQUIRE)

    @property
    def light_frames(self):
        return self.board.light_frames

    @property
    def fault_count(self):
        return self.board.fault_count

    def counters(self):
        return self.board.counters

    def switchings(self):
        cdef int64_t count = load_acquire(&self.board.switching_count, ACQUIRE), index
        kept = range(max(0, count - MAX_SWITCHINGS), count)
        return [self.board.switchings[index % MAX_SWITCHINGS] for index in kept]

    def add_fault(self, FaultKind kind, double value, int64_t start_ns, int64_t end_ns):
        cdef int64_t count = self.board.fault_count
        if count == MAX_FAULTS:
            raise ValueError("the table of faults is full")
        self.board.faults[count] = Fault(kind, value, start_ns, end_ns, False)
        store_release(&self.board.fault_count, count + 1, RELEASE)

    def add_light(self, const float[:, ::1] volts):
        cdef int channels = self.board.light.layers * self.board.wiring.channels
        cdef float* ring = <float*>(self.board + 1)
        cdef int64_t first = self.board.light_frames, frame
        if volts.shape[1] != channels:
            raise ValueError(f"the light has {volts.shape[1]} channels, not {channels}")
        with nogil:
            for frame in range(volts.shape[0]):
                memcpy(
                    ring + (first + frame) % self.board.light.capacity * channels,
                    &volts[frame, 0],
                    channels * sizeof(float),
                )
        store_release(&self.board.light_frames, first + volts.shape[0], RELEASE)
