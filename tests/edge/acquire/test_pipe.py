import os
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cython_ext.pipe_pump import pump
from cython_ext.ring import ANCHOR, END, FRAMES, Ring
from edge.acquire.pipe import PipeSource
from edge.acquire.source import Anchor
from edge.contracts.errors import PolarpulseError
from tests.edge.acquire.delivery import RIG, collect, samples_of


@pytest.fixture
def pipe():
    read_fd, write_fd = os.pipe()
    with os.fdopen(read_fd, "rb", 0) as reader, os.fdopen(write_fd, "wb", 0) as writer:
        yield reader.fileno(), writer


@given(capacity=st.integers(1, 50), write_bytes=st.integers(1, 300), block_frames=st.integers(1, 60))
def test_a_full_ring_makes_the_pipe_wait(capacity, write_bytes, block_frames):
    data = np.random.default_rng(0).bytes(6 * 500)
    ring, (read_fd, write_fd) = Ring(capacity, 6), os.pipe()

    def write():
        for start in range(0, len(data), write_bytes):
            os.write(write_fd, data[start : start + write_bytes])
        os.close(write_fd)

    def read():
        pump(read_fd, ring, 0)
        os.close(read_fd)
        ring.finish()

    for work in (write, read):
        threading.Thread(target=work).start()
    out, received, anchors = np.empty(6 * block_frames, np.uint8), b"", []
    while (item := ring.take(out, 30))[0] != END:
        assert item[0] in (FRAMES, ANCHOR)
        if item[0] == FRAMES:
            received += out[: 6 * item[1]].tobytes()
        else:
            anchors.append(item[1:])
    assert received == data
    assert anchors == sorted(anchors)
    assert anchors[-1][0] == 499


@pytest.mark.parametrize(
    ("sample_format", "delivered", "clip"),
    [("int16", "int16", (-32768, 32767)), ("uint16", "int32", (0, 65535)), ("float32", "float32", None)],
)
def test_formats(pipe, sample_format, delivered, clip):
    fd, writer = pipe
    samples = np.arange(32_000, 35_000).astype(sample_format).reshape(-1, 3)
    writer.write(samples.tobytes())
    writer.close()
    source = PipeSource(fd, RIG, block_frames=64, sample_format=sample_format)
    items = collect(source)
    assert isinstance(items[0], Anchor)
    assert (samples_of(items).dtype, source.instrument.clip_counts) == (delivered, clip)
    np.testing.assert_array_equal(samples_of(items), samples)


def test_one_frame_is_delivered_at_once_and_stop_ends_a_silent_pipe(pipe):
    fd, writer = pipe
    source = PipeSource(fd, RIG)
    items = source.items(0.01)
    assert next(items) is None
    writer.write(bytes(6 + 2))
    assert next(item for item in items if isinstance(item, np.ndarray)).shape == (1, 3)
    source.stop()
    assert not any(items)
    source.close()


def test_a_partial_frame_is_an_error_after_the_whole_ones(pipe):
    fd, writer = pipe
    writer.write(bytes(6 * 5 + 4))
    writer.close()
    items = PipeSource(fd, RIG).items(30)
    assert [type(next(items)), len(next(items))] == [Anchor, 5]
    with pytest.raises(PolarpulseError, match=r"4 bytes into a frame of 3 int16.*channel count"):
        next(items)


def test_a_read_error_names_the_input(tmp_path):
    fd = os.open(tmp_path, os.O_RDONLY)
    with pytest.raises(PolarpulseError, match=f"file descriptor {fd}: Is a directory"):
        collect(PipeSource(fd, RIG))
    os.close(fd)


def test_origin_is_declared_by_the_environment(pipe, monkeypatch):
    monkeypatch.delenv("POLARPULSE_ORIGIN", raising=False)
    assert PipeSource(pipe[0], RIG).origin == "unknown"
    monkeypatch.setenv("POLARPULSE_ORIGIN", "simulated")
    assert PipeSource(pipe[0], RIG).origin == "simulated"
    monkeypatch.setenv("POLARPULSE_ORIGIN", "fake")
    with pytest.raises(PolarpulseError, match="POLARPULSE_ORIGIN is 'fake'"):
        PipeSource(pipe[0], RIG)


def test_a_consumer_may_choose_each_wait(pipe):
    source = PipeSource(pipe[0], RIG)
    source.wait_by(lambda: 0.01)
    assert next(source.items(wait_s=3600)) is None
    source.close()


def test_a_consumer_rests_only_on_an_empty_ring_and_not_for_long(pipe, monkeypatch):
    rests = []
    monkeypatch.setattr("edge.acquire.live.time", SimpleNamespace(sleep=rests.append))
    source = PipeSource(pipe[0], RIG, block_frames=1)
    source.rest(0.04)
    source.rest(3600)
    frame_bytes = 2 * len(RIG.channels)
    assert rests == [0.04, pytest.approx((1 << 20) / frame_bytes / RIG.sample_rate_hz, rel=1e-3)]
    pipe[1].write(bytes(2 * frame_bytes))
    next(item for item in source.items(wait_s=60) if isinstance(item, np.ndarray))
    source.rest(0.04)
    source.close()
    assert len(rests) == 2
