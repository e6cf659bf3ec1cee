# The library that LD_PRELOAD puts into the command's processes.
#
# It is not a Python module: preload.ld exports the wrappers alone, and the linker discards Cython's
# module set-up, so the library also loads into `sh` or a C program. Hence every function is
# `noexcept nogil`, and no global has an initial value other than zero. A use of Python fails the link.

from libc.errno cimport (
    EAGAIN, EBUSY, EFAULT, EINTR, EINVAL, EIO, EMFILE, EMSGSIZE, ENODEV, ENOTTY, EPERM, ESRCH, ETIMEDOUT,
    errno,
)
from libc.math cimport M_PI, cos, floor, log, log1p, sin
from libc.stdint cimport INT64_MAX, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.stdio cimport snprintf, sscanf
from libc.stdlib cimport calloc, free, getenv
from libc.string cimport memcpy, memset, strcmp, strcpy, strdup, strlen, strncmp, strncpy
from posix.fcntl cimport F_GETFL, O_CREAT, O_NONBLOCK, O_RDWR, fcntl
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, mmap
from posix.signal cimport kill
from posix.stat cimport S_IFCHR, struct_stat
from posix.time cimport CLOCK_MONOTONIC, CLOCK_REALTIME, TIMER_ABSTIME, itimerspec, timespec, timeval
from posix.unistd cimport SEEK_END, getpid, lseek

from hw_sim.devices.linux cimport *
from hw_sim.devices.state cimport *

include "native/clock.pxi"
include "native/board.pxi"
include "native/wet_end.pxi"
include "native/ad7606.pxi"
include "native/ads131.pxi"
include "native/mcp3x08.pxi"
include "native/spidev.pxi"
include "native/gpiochip.pxi"
include "native/paths.pxi"
include "native/descriptors.pxi"


cdef void choose_model() noexcept nogil:
    if board.wiring.chip in (AD7606C, AD7606B, AD7606):
        use_ad7606()
    elif board.wiring.chip in (ADS131M04, ADS131M08):
        use_ads131()
    else:
        use_mcp3x08()
