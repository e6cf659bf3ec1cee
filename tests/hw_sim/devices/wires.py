"""What a test has at hand on the board: plain spidev and gpiod, and the raw ioctl of a native loop."""

import ctypes
import errno
import os
import struct
import time
from contextlib import contextmanager

import gpiod
import spidev
from gpiod.line import Direction, Edge, Value

RESET, CONVST, READY = 22, 23, 24

_libc = ctypes.CDLL(None, use_errno=True)


def open_spi(mode, hz=10_000_000):
    spi = spidev.SpiDev(0, 0)
    spi.mode, spi.max_speed_hz = mode, hz
    return spi


def exchange(spi, data, length=0):
    """One frame: hexadecimal text or bytes, padded with zeros."""
    data = bytes.fromhex(data) if isinstance(data, str) else data
    return bytes(spi.xfer2(list(data.ljust(length, b"\0"))))


def message(spi, frames, cs_change=True, keep_selected=False):
    """Send frames in one SPI_IOC_MESSAGE, and return its result and the replies."""
    buffers = [ctypes.create_string_buffer(frame, len(frame)) for frame in frames]
    changes = [cs_change] * (len(frames) - 1) + [keep_selected]
    transfers = b"".join(
        struct.pack("QQIIHBB4x", *[ctypes.addressof(buffer)] * 2, len(buffer), 0, 0, 0, change)
        for buffer, change in zip(buffers, changes, strict=True)
    )
    size = len(transfers) if len(transfers) < 1 << 14 else 0
    result = _libc.ioctl(spi.fileno(), 0x40006B00 | size << 16, transfers)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result, [buffer.raw for buffer in buffers]


def output(line, high=False):
    settings = gpiod.LineSettings(direction=Direction.OUTPUT, output_value=Value(int(high)))
    return gpiod.request_lines("/dev/gpiochip0", {line: settings})


def watch(edge=Edge.FALLING, events=1024):
    settings = gpiod.LineSettings(direction=Direction.INPUT, edge_detection=edge)
    return gpiod.request_lines("/dev/gpiochip0", {READY: settings}, event_buffer_size=events)


def is_high(request):
    return request.get_values() == [Value.ACTIVE]


def pulse(request, seconds=0.001):
    (line,), (idle,) = request.offsets, request.get_values()
    request.set_value(line, Value(1 - idle.value))
    if seconds:
        time.sleep(seconds)
    request.set_value(line, idle)


def words(data, size=2, signed=True):
    return [int.from_bytes(data[at : at + size], "big", signed=signed) for at in range(0, len(data), size)]


def crc(data, polynomial, initial=0):
    """By long division, with the polynomial's leading bit given."""
    degree = polynomial.bit_length() - 1
    rest = int.from_bytes(data, "big") << degree ^ initial << 8 * len(data)
    while rest.bit_length() > degree:
        rest ^= polynomial << rest.bit_length() - 1 - degree
    return rest


@contextmanager
def fails_with(name):
    try:
        yield
    except OSError as error:
        found = errno.errorcode[error.errno]
    else:
        found = "no error"
    assert found == name, found


def seconds_taken(function, *arguments):
    started = time.monotonic()
    function(*arguments)
    return time.monotonic() - started


def ad_read(spi, address):
    exchange(spi, bytes([0x40 | address, 0]))
    return exchange(spi, bytes([0x40 | address, 0]))[1]


def ad_configure(spi, *writes):
    """Enter register mode, write, and return to data mode."""
    for frame in ("6F00", *writes, "0000"):
        exchange(spi, frame)


def ad_sample(spi, length):
    """With CONVST tied to chip select, one frame starts the conversion and the next reads it."""
    exchange(spi, b"", length)
    time.sleep(0.001)
    return exchange(spi, b"", length)


def ads_command(spi, *items, length=18):
    """Send a command in 24-bit words, and return the reply that the next frame begins with."""
    exchange(spi, b"".join(item.to_bytes(2, "big") + b"\0" for item in items), length)
    time.sleep(0.0001)
    return words(exchange(spi, b"", length), signed=False)[0]


def ads_sample(spi, length=18):
    """A frame from after the filter has settled."""
    time.sleep(0.005)
    return exchange(spi, b"", length)
