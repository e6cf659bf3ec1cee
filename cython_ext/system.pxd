# What the acquisition threads need of the system, without the GIL, and Cython does not declare.

from libc.stdint cimport int64_t


# Ordered access to words shared between threads. Arm reorders plain loads and stores; x86 hides that.
cdef extern from * nogil:
    """
    #define pp_load_acquire(word) __atomic_load_n(word, __ATOMIC_ACQUIRE)
    #define pp_store_release(word, value) __atomic_store_n(word, value, __ATOMIC_RELEASE)
    #define pp_exchange(word, value) __atomic_exchange_n(word, value, __ATOMIC_SEQ_CST)
    #define pp_full_fence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
    """
    int64_t load_acquire "pp_load_acquire"(int64_t* word)
    void store_release "pp_store_release"(int64_t* word, int64_t value)
    int64_t exchange "pp_exchange"(int64_t* word, int64_t value)
    void full_fence "pp_full_fence"()


# The clock behind Python's time.monotonic_ns().
cdef extern from * nogil:
    """
    #include <stdint.h>
    #include <time.h>

    static inline int64_t pp_monotonic_ns(void) {
        struct timespec now;
    #ifdef __APPLE__
        clock_gettime(CLOCK_UPTIME_RAW, &now);
    #else
        clock_gettime(CLOCK_MONOTONIC, &now);
    #endif
        return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
    }
    """
    int64_t monotonic_ns "pp_monotonic_ns"()


cdef extern from "<poll.h>" nogil:
    struct pollfd:
        int fd
        short events
        short revents
    short POLLIN
    int poll(pollfd* fds, unsigned long count, int timeout_ms)
