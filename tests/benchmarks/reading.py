"""What reading a lab's file costs beside its bare library, and `host detect`'s time and memory on it.

    python -m tests.benchmarks.reading [GIGABYTES [SUFFIX...]]

Each format is written at a tenth of that size and at all of it, one file at a time.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import h5py
import numpy as np
import soundfile
from nptdms import ChannelObject, TdmsFile, TdmsWriter

from edge.console import format_table
from edge.contracts.instrument import load_instrument
from host.readers.recordings import open_lab_recording
from tests.support.commands import command
from tests.support.signals import seawater_counts

RIG = load_instrument("seawater")
BLOCK_FRAMES = 1 << 18
SEGMENT_FRAMES = 100_000


def write(path, piece, repeats):
    shape = (repeats * len(piece), piece.shape[1])
    if path.suffix == ".wav":
        with soundfile.SoundFile(path, "w", 200_000, 4, "PCM_16", format="RF64") as file:
            for _ in range(repeats):
                file.write(piece)
    elif path.suffix == ".npy":
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(
                file, {"descr": "<i2", "fortran_order": False, "shape": shape}
            )
            for _ in range(repeats):
                file.write(piece)
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            data = file.create_dataset("signal", shape, piece.dtype, chunks=(SEGMENT_FRAMES, 4))
            for start in range(0, shape[0], len(piece)):
                data[start : start + len(piece)] = piece
    else:
        with TdmsWriter(path) as writer:
            for part in np.split(piece, len(piece) // SEGMENT_FRAMES) * repeats:
                writer.write_segment(
                    [ChannelObject("run", name, part[:, k].copy()) for k, name in enumerate(RIG.channels)]
                )


def bare(path, side_by_side=True):
    """The library's own way to the same blocks of (frames, channels)."""
    if path.suffix == ".wav":
        yield from soundfile.blocks(path, BLOCK_FRAMES, dtype="int16")
    elif path.suffix == ".npy":
        with path.open("rb") as file:
            np.lib.format.read_magic(file)
            np.lib.format.read_array_header_1_0(file)
            while len(block := np.fromfile(file, np.int16, 4 * BLOCK_FRAMES)):
                yield block
    elif path.suffix == ".h5":
        with h5py.File(path) as file:
            data = file["signal"]
            yield from (
                data[start : start + 2 * SEGMENT_FRAMES] for start in range(0, len(data), 2 * SEGMENT_FRAMES)
            )
    else:
        with TdmsFile.open(path) as file:
            for chunk in file.data_chunks():
                parts = [chunk["run"][name][:] for name in RIG.channels]
                yield np.column_stack(parts) if side_by_side else parts


def ours(path):
    with closing(open_lab_recording(path, RIG)) as source:
        yield from source.items(1)


def cpu_seconds(blocks):
    start = time.process_time()
    for _ in blocks:
        pass
    return time.process_time() - start


def detect(path):
    """CPU seconds and peak megabytes."""
    words = command("host", "detect", path, "--instrument", "seawater", "--out", path.with_name("t.parquet"))
    process = subprocess.Popen(words, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    largest_gb, suffixes = float((sys.argv[1:] or [1])[0]), sys.argv[2:] or [".wav", ".npy", ".tdms", ".h5"]
    piece = seawater_counts(250)
    rows = [
        ["format", "GB", "detect CPU s", "s/GB", "peak MB", "read CPU s", "over bare", "over channels apart"]
    ]
    for suffix in suffixes:
        for gigabytes in (largest_gb / 10, largest_gb):
            with tempfile.TemporaryDirectory() as folder:
                write(path := Path(folder, f"signal{suffix}"), piece, round(gigabytes * 1e9 / piece.nbytes))
                seconds, megabytes = detect(path)
                own, library = np.min(
                    [[cpu_seconds(ours(path)), cpu_seconds(bare(path))] for _ in range(4)], axis=0
                )
                apart = f"{own / cpu_seconds(bare(path, False)):.2f}" if suffix == ".tdms" else ""
            figures = (f"{seconds:.1f}", f"{seconds / gigabytes:.1f}", f"{megabytes:.0f}", f"{own:.2f}")
            rows.append([suffix, f"{gigabytes:g}", *figures, f"{own / library:.2f}", apart])
    print(format_table(rows))


if __name__ == "__main__":
    main()
