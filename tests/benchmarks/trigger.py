"""What the trigger finds in the simulator's streams, which have drift, hum and shot noise."""

import numpy as np

from edge.console import format_table
from hw_sim.testing import Simulation
from tests.support.signals import Found

# Instrument, particles a second, seconds, and the laser powers that spread the heights.
CASES = [("seawater", 20, 60, (0.1, 1, 3)), ("aerosol", 1000, 2, (0.005, 0.03, 1))]
BLANK_S = 60


def found_in(simulation, seconds):
    return Found(simulation.instrument, simulation.blocks(simulation.frames_in(seconds)))


def isolated_pulses(instrument, rate_per_s, seconds, laser_power):
    """Of each pulse with none within two widths: its height in raw sigmas, and how often it was counted."""
    simulation = Simulation(instrument, rate_per_s=rate_per_s, laser_power=laser_power, seed=7)
    found, truth = found_in(simulation, seconds), simulation.take_truth()
    width = simulation.instrument.pulse_samples
    centres = truth["time_s"] * simulation.instrument.sample_rate_hz
    room = np.diff(centres, prepend=0, append=simulation.frames)
    alone = np.minimum(room[:-1], room[1:]) > 2 * width
    return np.array([truth["peak_sigma"], found.near(centres, width)])[:, alone]


def main():
    rows = [["", "above 3 sigmas", "tallest", "found", "3 to 6 sigmas", "found", "twice", "blank minute"]]
    for instrument, rate_per_s, seconds, powers in CASES:
        sigmas, counts = np.hstack(
            [isolated_pulses(instrument, rate_per_s, seconds, each) for each in powers]
        )
        above, dim = counts[sigmas > 3], counts[(sigmas > 3) & (sigmas < 6)]
        false = len(found_in(Simulation(instrument, rate_per_s=0, seed=8), BLANK_S))
        found, found_dim, twice = (f"{np.mean(each):.2%}" for each in (above > 0, dim > 0, above > 1))
        rows.append(
            [instrument, len(above), f"{sigmas.max():,.0f}", found, len(dim), found_dim, twice, false]
        )
    print(format_table(rows))


if __name__ == "__main__":
    main()
