# The board, as it lies in memory shared by the simulator and every process of the command.
# Times are nanoseconds of CLOCK_MONOTONIC, or of the virtual time that replaces it.

from libc.stdint cimport int64_t, uint8_t, uint16_t, uint64_t


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass


cdef extern from * nogil:
    int64_t load_acquire "__atomic_load_n"(int64_t* place, int order)
    void store_release "__atomic_store_n"(int64_t* place, int64_t value, int order)
    int64_t atomic_add "__atomic_add_fetch"(int64_t* place, int64_t value, int order)
    enum:
        ACQUIRE "__ATOMIC_ACQUIRE"
        RELEASE "__ATOMIC_RELEASE"


cdef enum:
    INPUTS = 8
    MAX_FAULTS = 64
    MAX_LINES = 256
    MAX_EDGES = 1024
    # The longest frame is an ADS131's reply to a read of 128 registers in 32-bit words.
    FRAME_BYTES = 520
    # The board has the header's GPIO chip and one with nothing wired to it.
    HEADER = 0
    GPIOCHIPS = 2
    PLATES = 2
    MAX_SWITCHINGS = 4096


# A frame of light holds these layers in turn, as many as `Light.layers` says. See signal/light_states.py.
cdef enum:
    FLOWING
    STILL
    DARK
    UNPOLARISED
    PER_Q


cpdef enum Role:
    NO_ROLE
    LASER
    PUMP
    FLUSH_PUMP


cpdef enum ChipKind:
    AD7606C
    AD7606B
    AD7606
    ADS131M04
    ADS131M08
    MCP3008
    MCP3208


cpdef enum FaultKind:
    BIT_ERRORS
    MISO_HIGH
    MISO_LOW
    STUCK_BUSY
    STUCK_DRDY
    TIMEOUT
    SLOW_SCLK
    SLOW_BUS
    SLOW_CLKIN
    RESET
    STALL
    STUCK_PLATE


cdef struct Wiring:
    ChipKind chip
    int channels
    int channel_of_input[INPUTS]  # -1 where the input is grounded
    double full_scale_v  # where straps or a reference set it
    double clkin_hz
    int reset_line  # -1 where a pin is not wired
    int convst_line
    int ready_line  # BUSY or DRDY


cdef struct Plate:
    int step_line
    int home_line
    int wake_line  # -1 if the driver is always awake
    int steps_per_turn
    double home_rad
    int position  # steps past home


cdef struct WetEnd:
    Role roles[MAX_LINES]
    int plate_count
    Plate plates[PLATES]  # the half-wave plate, then the quarter-wave plate
    double polariser_rad


cdef struct Switching:
    int64_t time_ns
    int line
    bint level


cdef struct Host:
    int64_t bufsiz
    int64_t spi_core_hz
    int64_t call_overhead_ns
    int64_t transfer_overhead_ns
    int64_t least_byte_ns  # however fast SCLK is
    int64_t cs_change_ns
    int gpiochip_numbers[GPIOCHIPS]
    int gpiochip_lines[GPIOCHIPS]
    int chip_select_lines[2]  # held by the kernel; -1 for none


cdef struct Light:
    double rate_hz
    int layers
    int64_t capacity  # frames in the ring, which follows the Board in memory
    int64_t patience_ns  # how long a command waits for late light before its calls fail
    int64_t precomputed_step  # frames between precomputed conversions; 0 to convert by the clock


cdef struct Counters:
    int64_t conversions
    int64_t conversions_read
    int64_t messages
    int64_t messages_refused
    int64_t frames
    int64_t frames_corrupted
    int64_t frames_misclocked
    int64_t frames_torn
    int64_t timeouts
    int64_t resets
    int64_t edges
    int64_t edges_dropped
    int64_t light_waits
    int64_t first_read_ns
    int64_t last_read_ns


cdef struct Fault:
    FaultKind kind
    double value
    int64_t start_ns  # since the epoch
    int64_t end_ns
    bint spent


cdef struct Frame:
    # What has crossed the bus since chip select fell.
    bint selected
    bint corrupted
    bint misclocked
    int64_t start_ns
    int length
    int reply_length  # the chip sends zeros after this many bytes
    uint8_t mosi[FRAME_BYTES]
    uint8_t miso[FRAME_BYTES]


cdef struct Line:
    int owner_pid
    uint64_t flags
    bint level
    char consumer[32]


cdef struct Edge:
    int64_t time_ns
    bint rising
    unsigned int number


cdef struct EdgeQueue:
    unsigned int capacity
    unsigned int oldest
    unsigned int count
    unsigned int numbered
    Edge edges[MAX_EDGES]


cdef struct Ad7606:
    uint8_t registers[64]
    bint register_mode
    bint just_written
    uint8_t read_value
    bint converting
    bint unread
    int64_t convst_ns
    int64_t done_ns
    int64_t result_ns  # when the conversion in the output registers began
    int next_byte


cdef struct Ads131:
    uint16_t registers[64]
    uint16_t flags  # the bits of STATUS that record events
    uint16_t reply
    bint reply_is_status
    int read_address
    int read_count
    bint standby
    bint sending_samples
    int queued
    int64_t queue_ns[2]
    int64_t sent_ns  # the conversion last read, which an empty queue repeats
    int64_t synchronised_ns
    int64_t next_ns
    double next_fraction_ns
    int64_t precomputed_due_ns


cdef struct Mcp3x08:
    int start_bit  # -1 until it has been seen
    int request
    int code


cdef struct Board:
    pthread_mutex_t lock
    Wiring wiring
    WetEnd wet_end
    Host host
    Light light
    char gpiochip_labels[GPIOCHIPS][32]
    int64_t light_frames  # written so far
    int64_t epoch_ns  # when a device was first opened: time zero of the light and the faults
    int64_t time_ns  # how far the chip has run, which during a message is ahead of the clock
    int64_t virtual_ns  # 0 on a board that keeps the wall clock
    int64_t lag_ns  # how far virtual time has fallen behind the wall clock
    int clock_owner  # the thread that last used a device
    uint64_t random_state
    int64_t fault_count
    Fault faults[MAX_FAULTS]
    Counters counters

    unsigned int spi_mode
    unsigned int spi_hz
    Frame frame
    Line lines[GPIOCHIPS][MAX_LINES]
    EdgeQueue queue

    bint laser_off
    bint flow_off
    double incident[3]  # Q, U and V behind the plates
    int64_t switching_count
    Switching switchings[MAX_SWITCHINGS]

    bint ready_level
    bint in_reset
    int64_t reset_since_ns
    int64_t deaf_until_ns
    int64_t setup_number  # changes whenever precomputed frames go out of date
    Ad7606 ad7606
    Ads131 ads131
    Mcp3x08 mcp
