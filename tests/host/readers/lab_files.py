"""One signal, saved in each format as its usual writer would."""

from contextlib import closing

import h5py
import numpy as np
import pandas as pd
import scipy.io
import scipy.io.wavfile
import soundfile
from nptdms import ChannelObject, TdmsWriter

from edge.contracts.instrument import Instrument
from host.cli.reading import reading_of
from host.readers.recordings import open_lab_recording
from tests.support.signals import gaussians, noise

RATE_HZ = 50_000
NAMES = ("fwd", "side", "depol")
RIG = Instrument(name="rig", sample_rate_hz=RATE_HZ, channels=NAMES, trigger={"pulse_width_s": 0.001})


def counts(frames=6000, seed=0):
    pulses = gaussians(frames, np.arange(300, frames - 100, 500), 3000, 50)
    return np.rint(200 + pulses * [1, 0.5, 0.2] + noise(frames, 3, 8, seed)).astype(np.int16)


def options(array=None, channels=None, rate=None, layout=None, unit=None):
    return reading_of(array, channels, rate, layout, unit)


def values(path, rig=RIG, **given):
    with closing(open_lab_recording(path, rig, options(**given))) as source:
        blocks = (getattr(item, "samples", item) for item in source.items(1))
        samples = np.concatenate([block.copy() for block in blocks if isinstance(block, np.ndarray)])
    return samples * source.instrument.units_per_count


def resolved(path, rig=RIG, **given):
    with closing(open_lab_recording(path, rig, options(**given))) as source:
        return source.instrument


def times(samples):
    return np.arange(len(samples)) / RATE_HZ


def frame(samples):
    """With a time column, and the channels in another order."""
    return pd.DataFrame({"time": times(samples)} | {NAMES[k]: samples[:, k] for k in (2, 0, 1)})


def tdms(path, samples, rows=1000, names=NAMES, **properties):
    with TdmsWriter(path) as writer:
        for start in range(0, len(samples), rows):
            part, timing = samples[start : start + rows], {"wf_increment": 1 / RATE_HZ} | properties
            writer.write_segment(
                [ChannelObject("Run", name, part[:, k].copy(), timing) for k, name in enumerate(names)]
            )


def tdms_in_turn(path, samples):
    with TdmsWriter(path) as writer:
        for k in (2, 0, 1):
            for part in np.array_split(samples[:, k], k + 2):
                writer.write_segment([ChannelObject("Run", NAMES[k], part.copy())])


def tdms_interleaved(path, samples):
    """As LabVIEW streams: one header, and chunk after chunk behind it."""
    tdms(path, samples[:10], 10)
    content = bytearray(path.read_bytes()[: -samples[:10].nbytes] + samples.tobytes())
    content[4] |= 1 << 5
    content[12:20] = (len(content) - 28).to_bytes(8, "little")
    path.write_bytes(content)


def lvm(path, samples, segments=2, steps=("2,000000E-5",) * 2):
    lines = ["LabVIEW Measurement\t", "Separator\tTab", "Decimal_Separator\t,", "***End_of_Header***\t"]
    for part, step in zip(np.array_split(samples, segments), steps, strict=True):
        lines += ["\t", "Channels\t3", "Delta_X" + f"\t{step}" * 3, "***End_of_Header***"]
        lines += ["\t".join(["X_Value", *NAMES, "Comment"])]
        lines += ["".join(f"\t{value},000000" for value in row) for row in part.tolist()]
    path.write_text("\r\n".join(lines))


def hdf5(path, samples):
    with h5py.File(path, "w") as file:
        data = file.create_dataset("run/adc", data=samples.T[::-1], chunks=(1, 29), compression="gzip")
        data.attrs["channel_names"] = NAMES[::-1]
        file["run/gains"] = [1.0, 2, 3, 4]
        file["settings/sample_rate"] = RATE_HZ


def hdf5_vectors(path, samples):
    with h5py.File(path, "w") as file:
        for name, column in frame(samples).items():
            file[name] = column


def hdf5_records(path, samples):
    with h5py.File(path, "w") as file:
        file["log"] = frame(samples).to_records(index=False)


def hdf5_groups(path, samples):
    with h5py.File(path, "w") as file:
        file["time"] = times(samples)
        for k, name in enumerate(NAMES):
            file[f"run/{name}/raw"] = samples[:, k]


def r_table(path, samples):
    """As write.table does it, with no name above the row numbers."""
    rows = (f'"{n}" {c} {b} {a}' for n, (a, b, c) in enumerate(samples.tolist(), start=1))
    path.write_text("\n".join([" ".join(f'"{name}"' for name in NAMES[::-1]), *rows]))


def mat73(path, samples):
    with h5py.File(path, "w", userblock_size=512) as file:
        letters = np.array([[ord(letter) for letter in name.ljust(5)] for name in NAMES[::-1]], np.uint16)
        variables = (
            ("x", samples[:, ::-1], "int16"),
            ("Fs", [[float(RATE_HZ)]], "double"),
            ("names", letters, "char"),
        )
        for name, value, kind in variables:
            file.create_dataset(name, data=np.transpose(value)).attrs["MATLAB_class"] = np.bytes_(kind)
    sign_as_matlab(path)


def sign_as_matlab(path):
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def picoscope_mat(path, samples):
    variables = {name: samples[:, k, None].astype(np.float32) for k, name in enumerate("ABC")}
    scipy.io.savemat(
        path, variables | {"Tinterval": 1 / RATE_HZ, "Tstart": 0.0, "Length": len(samples)}, format="4"
    )


def stamped(path, samples):
    index = pd.date_range("2026-06-01", periods=len(samples), freq="20us")
    table = frame(samples).assign(time=index)
    table.to_parquet(path) if path.suffix == ".parquet" else table.to_csv(path, index=False)


WRITERS = {
    "a.wav": lambda path, x: soundfile.write(path, x, RATE_HZ, "PCM_16"),
    "rf64.wav": lambda path, x: soundfile.write(
        path, x.astype(np.int32) << 8, RATE_HZ, "PCM_24", format="RF64"
    ),
    "int64.wav": lambda path, x: scipy.io.wavfile.write(path, RATE_HZ, x.astype(np.int64)),
    "a.npy": np.save,
    "wide.npy": lambda path, x: np.save(path, x.T.copy()),
    "timed.npy": lambda path, x: np.save(path, np.column_stack([times(x), x])),
    "fields.npy": lambda path, x: np.save(path, frame(x).to_records(index=False)),
    "a.npz": lambda path, x: np.savez_compressed(path, signal=x.T, t=times(x), fs=RATE_HZ),
    "a.raw": lambda path, x: x.tofile(path),
    "a.tdms": tdms,
    "turns.tdms": tdms_in_turn,
    "interleaved.tdms": tdms_interleaved,
    "a.lvm": lvm,
    "a.h5": hdf5,
    "vectors.hdf5": hdf5_vectors,
    "groups.h5": hdf5_groups,
    "records.h5": hdf5_records,
    "a.mat": lambda path, x: scipy.io.savemat(path, {"run": {"data": x.T, "fs": RATE_HZ, "who": "me"}}),
    "pico.mat": picoscope_mat,
    "v73.mat": mat73,
    "a.parquet": lambda path, x: frame(x).to_parquet(path),
    "stamped.parquet": stamped,
    "a.csv": lambda path, x: frame(x).to_csv(path),
    "stamped.csv": stamped,
    "dated.csv": lambda path, x: pd.DataFrame(
        x, pd.date_range("2026-06-01", periods=len(x), freq="20us"), NAMES
    ).to_csv(path),
    "r.txt": r_table,
    "numbered.csv": lambda path, x: pd.DataFrame(x).to_csv(path, index=False),
    "german.csv": lambda path, x: frame(x * 1.0).to_csv(path, sep=";", decimal=",", index=False),
    "a.tsv": lambda path, x: frame(x).to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "a.txt": lambda path, x: np.savetxt(path, np.column_stack([times(x), x])),
    "a.dat": lambda path, x: np.savetxt(path, x[:, ::-1], "%6d", header=" ".join(NAMES[::-1])),
}
