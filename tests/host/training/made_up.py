"""Made-up instruments whose classes differ by the shape of their pulses, written as streams or cut."""

import numpy as np
import pandas as pd

from edge.contracts.instrument import Instrument, TriggerSettings

RATE_HZ = 10_000
SPACING = 400
SHAPES = {
    "round": lambda t: np.exp(-(t**2) / 2),
    "skewed": lambda t: np.exp(-(np.where(t < 0, 2 * t, t / 1.5) ** 2) / 2),
    "flat": lambda t: np.exp(-((t / 1.3) ** 6) / 2),
}


def instrument(channels=1, **changes):
    names = ("a", "b", "c")[:channels]
    return Instrument(
        name="rig",
        sample_rate_hz=RATE_HZ,
        channels=names,
        trigger=TriggerSettings(pulse_width_s=0.004),
        **changes,
    )


def instrument_file(folder, channels=1):
    path = folder / "rig.toml"
    names = list(instrument(channels).channels)
    path.write_text(
        f'name = "rig"\nsample_rate_hz = {RATE_HZ}\nchannels = {names}\n[trigger]\npulse_width_s = 0.004'
    )
    return path


def pulses(name, count, seed, channels=1, gain=1.0):
    """(count, SPACING, channels) with a pulse in the middle of each, and the pulses' sigmas in samples."""
    rng = np.random.default_rng([seed, list(SHAPES).index(name)])
    sigmas = rng.uniform(5, 9, count)
    t = (np.arange(SPACING) - SPACING / 2 - rng.uniform(-2, 2, (count, 1))) / sigmas[:, None]
    heights = 10 ** rng.uniform(2, 3.5, (count, 1, 1)) / (1 + np.arange(channels))
    samples = 500 + SHAPES[name](t)[..., None] * heights + rng.normal(0, 3, (count, SPACING, channels))
    return (gain * samples).astype(np.float32), sigmas


def write_stream(path, name, count, seed=0, **options):
    samples, _ = pulses(name, count, seed, **options)
    np.save(path.with_suffix(".npy"), samples.reshape(-1, samples.shape[-1]))


def write_windows(path, name, count, seed=0, **options):
    """A hundred samples each, with the pulse at four tenths."""
    np.save(path.with_suffix(".npy"), pulses(name, count, seed, **options)[0][:, 160:260])


def write_csv(path, name, count, seed=0, **options):
    """Windows that last ten sigmas of their pulse."""
    samples, sigmas = pulses(name, count, seed, **options)
    halves = np.round(5 * sigmas).astype(int)
    rows = np.concatenate([one[200 - half : 200 + half] for one, half in zip(samples, halves, strict=True)])
    table = pd.DataFrame(rows, columns=instrument(rows.shape[1]).channels)
    table.assign(id=np.repeat(np.arange(count), 2 * halves)).to_csv(path.with_suffix(".csv"), index=False)


def write_data(folder, write, counts, seed=0, **options):
    """`counts` gives each class's pulses: a number, or a number for each of its recordings."""
    for name, sizes in counts.items():
        (folder / name).mkdir(parents=True)
        for number, size in enumerate(np.atleast_1d(sizes), start=1):
            write(folder / name / f"run-{number}", name, int(size), seed=1000 * seed + number, **options)
    return folder
