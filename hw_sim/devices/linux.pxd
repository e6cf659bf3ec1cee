# The parts of Linux's interface that Cython does not declare.

from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from posix.time cimport itimerspec

from hw_sim.devices.state cimport pthread_mutex_t


cdef extern from "<pthread.h>" nogil:
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)
    int pthread_mutex_consistent(pthread_mutex_t*)


cdef extern from "<dlfcn.h>" nogil:
    void* RTLD_NEXT
    void* dlsym(void* library, const char* name)
    void* dlvsym(void* library, const char* name, const char* version)


cdef extern from "<fcntl.h>" nogil:
    enum:
        AT_FDCWD
        AT_SYMLINK_NOFOLLOW
        O_CLOEXEC


cdef extern from "<linux/limits.h>" nogil:
    enum:
        PATH_MAX


cdef extern from "<poll.h>" nogil:
    struct pollfd:
        int fd
        short events
        short revents
    enum:
        POLLIN


cdef extern from "<sys/stat.h>" nogil:
    struct struct_statx "statx":
        uint16_t stx_mode
        uint32_t stx_rdev_major
        uint32_t stx_rdev_minor


cdef extern from "<sys/syscall.h>" nogil:
    enum:
        SYS_newfstatat
        SYS_statx
    long syscall(long number, ...)


cdef extern from "<unistd.h>" nogil:
    """
    #include <sys/syscall.h>

    static inline int pp_thread_id(void) {
        static __thread int id;
        return id ? id : (id = syscall(SYS_gettid));
    }
    """
    int thread_id "pp_thread_id"()


cdef extern from "<sys/sysmacros.h>" nogil:
    uint64_t makedev(unsigned int major, unsigned int minor)


cdef extern from "<sys/timerfd.h>" nogil:
    enum:
        TFD_CLOEXEC
        TFD_TIMER_ABSTIME
    int timerfd_create(int clock, int flags)
    int timerfd_settime(int fd, int flags, const itimerspec* new, itimerspec* old)


cdef extern from "<linux/spi/spidev.h>" nogil:
    struct spi_ioc_transfer:
        uint64_t tx_buf
        uint64_t rx_buf
        uint32_t len
        uint32_t speed_hz
        uint16_t delay_usecs
        uint8_t bits_per_word
        uint8_t cs_change
    const uint32_t SPI_IOC_RD_MODE, SPI_IOC_WR_MODE, SPI_IOC_RD_MODE32, SPI_IOC_WR_MODE32
    const uint32_t SPI_IOC_RD_LSB_FIRST, SPI_IOC_WR_LSB_FIRST
    const uint32_t SPI_IOC_RD_BITS_PER_WORD, SPI_IOC_WR_BITS_PER_WORD
    const uint32_t SPI_IOC_RD_MAX_SPEED_HZ, SPI_IOC_WR_MAX_SPEED_HZ
    enum:
        SPI_CS_HIGH
        SPI_NO_CS
    uint32_t SPI_IOC_MESSAGE(int transfers)
    uint32_t _IOC_SIZE(uint32_t request)


cdef extern from "<linux/gpio.h>" nogil:
    const uint32_t GPIO_GET_CHIPINFO_IOCTL, GPIO_V2_GET_LINEINFO_IOCTL, GPIO_V2_GET_LINE_IOCTL
    const uint32_t GPIO_V2_LINE_SET_CONFIG_IOCTL, GPIO_V2_LINE_GET_VALUES_IOCTL, GPIO_V2_LINE_SET_VALUES_IOCTL
    enum:
        GPIO_V2_LINES_MAX
        GPIO_V2_LINE_NUM_ATTRS_MAX
        GPIO_V2_LINE_ATTR_ID_FLAGS
        GPIO_V2_LINE_ATTR_ID_OUTPUT_VALUES
        GPIO_V2_LINE_EVENT_RISING_EDGE
        GPIO_V2_LINE_EVENT_FALLING_EDGE
        LINE_USED "GPIO_V2_LINE_FLAG_USED"
        LINE_ACTIVE_LOW "GPIO_V2_LINE_FLAG_ACTIVE_LOW"
        LINE_INPUT "GPIO_V2_LINE_FLAG_INPUT"
        LINE_OUTPUT "GPIO_V2_LINE_FLAG_OUTPUT"
        LINE_EDGE_RISING "GPIO_V2_LINE_FLAG_EDGE_RISING"
        LINE_EDGE_FALLING "GPIO_V2_LINE_FLAG_EDGE_FALLING"
        LINE_PULL_UP "GPIO_V2_LINE_FLAG_BIAS_PULL_UP"
        # GPIO_V2_LINE_FLAG_EVENT_CLOCK_REALTIME, which the headers of Linux 5.10 lack.
        LINE_CLOCK_REALTIME "(1 << 11)"
    struct gpiochip_info:
        char name[32]
        char label[32]
        uint32_t lines
    struct gpio_v2_line_values:
        uint64_t bits
        uint64_t mask
    struct gpio_v2_line_attribute:
        uint32_t id
        uint64_t flags
        uint64_t values
    struct gpio_v2_line_config_attribute:
        gpio_v2_line_attribute attr
        uint64_t mask
    struct gpio_v2_line_config:
        uint64_t flags
        uint32_t num_attrs
        gpio_v2_line_config_attribute attrs[10]
    struct gpio_v2_line_request:
        uint32_t offsets[64]
        char consumer[32]
        gpio_v2_line_config config
        uint32_t num_lines
        uint32_t event_buffer_size
        int fd
    struct gpio_v2_line_info:
        char name[32]
        char consumer[32]
        uint32_t offset
        uint64_t flags
    struct gpio_v2_line_event:
        uint64_t timestamp_ns
        uint32_t id
        uint32_t offset
        uint32_t seqno
        uint32_t line_seqno
