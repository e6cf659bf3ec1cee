"""Reading a pipe straight into the ring, in one call that never takes the GIL."""

import os

from libc.errno cimport EAGAIN, EINTR, errno
from libc.stdint cimport int64_t
from libc.string cimport memcpy
from posix.unistd cimport read

from cython_ext.ring cimport Ring
from cython_ext.system cimport monotonic_ns


def pump(int fd, Ring ring not None, double anchor_interval_s, bytes begun=b""):
    cdef char* slot
    cdef Py_ssize_t room, got, frames, partial = len(begun)
    cdef int64_t now_ns, total = 0, next_anchor_ns = 0
    cdef int failure = 0
    ring.reserve(&slot)
    memcpy(slot, <const char*>begun, partial)
    with nogil:
        while True:
            ring.await_room()
            if not ring.await_input(fd):
                break
            # The start of a frame waits in its slot, unpublished, until the rest arrives.
            room = ring.reserve(&slot)
            got = read(fd, slot + partial, room * ring.frame_bytes - partial)
            if got < 0 and (errno == EINTR or errno == EAGAIN):
                continue
            if got <= 0:
                failure = errno if got else 0
                break
            frames = (partial + got) // ring.frame_bytes
            partial = (partial + got) % ring.frame_bytes
            if frames:
                total += frames
                now_ns = monotonic_ns()
                if now_ns >= next_anchor_ns and ring.put_anchor(total - 1, now_ns):
                    next_anchor_ns = now_ns + <int64_t>(anchor_interval_s * 1e9)
                ring.commit(frames)
    if failure:
        raise OSError(failure, os.strerror(failure))
    if partial:
        ring.reserve(&slot)
    return slot[:partial], ring.stop_asked()
