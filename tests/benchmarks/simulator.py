"""How fast the simulator streams, and how hard its seawater classes are.

Run `python -m tests.benchmarks.simulator`. Speeds are seconds of signal per second of CPU, so they hold for
one core whatever else the machine is doing.
"""

import resource
import subprocess

from edge.console import format_table
from host.research.papers.study import reproduce
from tests.support.commands import command

HELD_OUT = 4000
PEAK = ["--rate", 20_000, "--evenly-spaced"]
# Name, options, seconds to stream, and the multiple of real time that is needed.
STREAMS = [
    ("seawater, 50/s", ["--instrument", "seawater"], 300, 10),
    ("aerosol, 20,000/s", ["--instrument", "aerosol", *PEAK], 10, 1),
    ("aerosol-17, 20,000/s", ["--instrument", "aerosol-17", *PEAK], 5, 1),
]


def stream_cpu_s(options, seconds):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    arguments = command("hw-sim", "stream", "--seconds", seconds, *options)
    subprocess.run(arguments, stdout=subprocess.DEVNULL, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def plp_ave_accuracy(held_out, seed):
    """The seawater paper's 5-6-4 sigmoid network on pulse averages, as `host reproduce` runs it."""
    result = reproduce("seawater", methods=["plp-ave"], held_out=held_out, seed=seed)
    return result["methods"]["plp-ave"]["accuracy"]


def main():
    rows = [["hw-sim stream", "start-up, s", "x real time", "with start-up", "needed"]]
    for name, options, seconds, needed in STREAMS:
        start_s, total_s = stream_cpu_s(options, 1e-3), stream_cpu_s(options, seconds)
        speeds = (seconds / (total_s - start_s), seconds / total_s)
        rows.append([name, f"{start_s:.1f}", *(f"{speed:.1f}" for speed in speeds), needed])
    print(format_table(rows))

    scores = ", ".join(f"{plp_ave_accuracy(HELD_OUT, seed):.1%}" for seed in range(5))
    print(f"\nPLP-Ave on about {HELD_OUT:,} held-out simulated particles, five seeds: {scores}")


if __name__ == "__main__":
    main()
