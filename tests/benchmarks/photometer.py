"""Measured pulses from a lab's files to a node's export, by the commands alone and with their defaults."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from edge.console import format_table
from tests.support.commands import run


def recalls(real_data, folder, seed):
    """Per class, the share of its test pulses whose exported `label` is right. `unknown` is wrong."""
    sp2, model, node = real_data / "sp2", folder / "sp2.pulsemodel", folder / "node"
    instrument = ["--instrument", sp2 / "instrument.toml"]
    run("host", "train", sp2 / "train", *instrument, "--out", model, "--seed", seed)
    run("edge", "init", node, *instrument)
    run("host", "deploy-model", model, "--to", node)
    recordings = sorted(sp2.glob("test/*/*.npy"))
    for recording in recordings:
        run("edge", "run", node, "--source", recording)
    run("host", "export", node, "--out", folder / "particles.csv")
    table = pd.read_csv(folder / "particles.csv")
    truth = table["run"].map({number: path.parent.name for number, path in enumerate(recordings, start=1)})
    assert len(table) == sum(len(np.load(path)) for path in recordings)
    return (table["label"] == truth).groupby(truth).mean()


def main():
    rows = []
    for seed in range(3):
        with tempfile.TemporaryDirectory() as scratch:
            found = recalls(Path(os.environ["POLARPULSE_REAL_DATA"]), Path(scratch), seed)
        rows.append([seed, *(f"{share:.3f}" for share in (*found, found.mean()))])
    print(format_table([["seed", *found.index, "balanced accuracy"], *rows]))


if __name__ == "__main__":
    main()
