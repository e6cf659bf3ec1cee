"""`host train` with no options against MiniRocket, on measured series whose shape tells their class.

Run `python -m tests.benchmarks.shapes [SET ...]`, with the `benchmark` extra installed. The sets are those of
the UCR and UEA archives that come with aeon. Both methods learn the same 65% of each, and face the rest.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from aeon.classification.convolution_based import MiniRocketClassifier
from aeon.datasets import load_from_ts_file
from aeon.datasets._data_loaders import MODULE
from sklearn.model_selection import StratifiedShuffleSplit

from edge.console import format_table
from edge.contracts.instrument import Instrument
from host.api import evaluate, train

SETS = ("OSULeaf", "JapaneseVowels", "ArrowHead", "GunPoint", "ItalyPowerDemand")
SPLITS, HELD_OUT = 5, 0.35


def load(name):
    """Series as (channels, samples), and their labels."""
    folder = Path(MODULE) / "data" / name
    parts = [load_from_ts_file(str(folder / f"{name}_{part}.ts")) for part in ("TRAIN", "TEST")]
    return [one for series, _ in parts for one in series], np.concatenate([labels for _, labels in parts])


def write_data(folder, series, labels, rows, instrument):
    for label in np.unique(labels):
        own = [series[row].T for row in rows if labels[row] == label]
        table = pd.DataFrame(np.concatenate(own), columns=instrument.channels)
        (folder / label).mkdir(parents=True)
        ids = np.repeat(np.arange(len(own)), list(map(len, own)))
        table.assign(id=ids).to_csv(folder / label / "pulses.csv", index=False)
    return folder


def compare(series, labels, learnt, tested, seed):
    channels = [f"c{number}" for number in range(len(series[0]))]
    instrument = Instrument(name="archive", sample_rate_hz=1000, channels=channels, unit="V")
    with tempfile.TemporaryDirectory() as scratch:
        data = write_data(Path(scratch, "data"), series, labels, learnt, instrument)
        start = time.process_time()
        bundle = train(data, instrument, seed=seed)
        seconds = time.process_time() - start
        ours = evaluate(bundle, write_data(Path(scratch, "test"), series, labels, tested, instrument))
    longest = max(one.shape[1] for one in series)
    padded = np.array([np.pad(one, [(0, 0), (0, longest - one.shape[1])]) for one in series])
    peer = MiniRocketClassifier(random_state=seed).fit(padded[learnt], labels[learnt])
    chosen = f"{bundle.manifest.training['architecture']}-{bundle.manifest.encoding.framing.bins}"
    figures = ours["accuracy"], peer.score(padded[tested], labels[tested]), ours["unknown"] / ours["pulses"]
    return (*figures, seconds), chosen


def main(names):
    rows = [["set", "int8", "MiniRocket", "unknown", "most CPU s", "chosen"]]
    for name in names:
        series, labels = load(name)
        splits = StratifiedShuffleSplit(SPLITS, test_size=HELD_OUT, random_state=0).split(labels, labels)
        trials = [compare(series, labels, *split, seed) for seed, split in enumerate(splits)]
        figures = np.array([each for each, _ in trials])
        shares = (f"{share:.1%}" for share in figures[:, :3].mean(axis=0))
        rows.append([name, *shares, f"{figures[:, 3].max():.0f}", " ".join(each for _, each in trials)])
    print(format_table(rows))


if __name__ == "__main__":
    main(sys.argv[1:] or SETS)
