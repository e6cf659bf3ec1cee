"""Six months of a schedule on a fast clock, with a bloom and fouling: `python -m tests.benchmarks.soak`.

The node's own service, pipeline, model and database run on simulated water. Only the clock and the ADC are
stand-ins. Each cycle replays one of a few recordings, and commits every 30 s to save time.
"""

import os
import subprocess
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

from edge.records.reader import Records
from tests.support.bundles import variant
from tests.support.clocks import NEW_YEAR_S, FastClock
from tests.support.commands import command
from tests.support.simulated_water import intervals_of, new_node, seawater, water

DAY_S, WEEK_S, RATE_HZ = 86_400, 7 * 86_400, 12_000
BEAD = "polystyrene-10um"
# As shares of the whole time.
BLOOM, FOULING_FROM, FOULING_STAGES = (0.40, 0.45), 0.7, (0.2, 0.35, 0.5)


@dataclass
class Soak:
    days: float = 180
    sample_s: int = 180
    every_s: int = 1800
    interval_s: int = 60
    quota_mb: int = 250
    # Sampled at the start of each cycle.
    memory_mb: list = field(default_factory=list)
    disk_mb: list = field(default_factory=list)

    @property
    def cycles(self):
        return round(self.days * DAY_S / self.every_s)

    def run(self, folder, monkeypatch):
        node = new_node(
            folder,
            variant(),
            f"[schedule]\nsample_s = {self.sample_s}\nevery_s = {self.every_s}\n"
            f"[intervals]\nlength_s = {self.interval_s}\n"
            f"[storage]\nquota_mb = {self.quota_mb}\ncommit_interval_s = 30\n"
            f'[[alerts]]\nwatch = "total"\nabove_per_ml = 5000\nfor_s = {self.sample_s}\n',
        )
        stages = [{"rate_per_s": 60}, *({"fouling": each} for each in (0, *FOULING_STAGES))]
        bloom, *ordinary = (
            water(self.sample_s, rate_hz=RATE_HZ, **{"rate_per_s": 8, "mixture": {BEAD: 1}} | each).samples
            for each in stages
        )
        clock = FastClock(monkeypatch)

        def blocks():
            self.memory_mb.append(
                int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
            )
            self.disk_mb.append(sum(each.stat().st_size for each in node.glob("records.sqlite*")) / 1e6)
            share = (clock.utc_s - NEW_YEAR_S) / (self.days * DAY_S)
            stage = int(np.clip(np.ceil((share - FOULING_FROM) / (1 - FOULING_FROM) * 3), 0, 3))
            samples = bloom if BLOOM[0] <= share < BLOOM[1] else ordinary[stage]
            return np.split(samples, self.sample_s // 10)

        return clock.serve(node, blocks, self.cycles * self.sample_s, seawater(rate_hz=RATE_HZ))

    def check(self, node, summary):
        """Returns what was found, having asserted that nothing is missing."""
        per_cycle = self.sample_s // self.interval_s
        with Records(node) as records:
            intervals = [
                (each.start_utc.timestamp(), each.total.count + each.health.too_long, each.warnings)
                for each in intervals_of(node)
            ]
            alerts, totals = records.alerts(), records.totals()
            stored = sum(len(particles) for *_, particles in records.blocks())
            reserved = dict(records.rows("SELECT run, count(*) FROM waveforms WHERE reserved GROUP BY run"))
        starts_s, counts, warnings = zip(*intervals, strict=True)
        expected_s = self.every_s * np.arange(self.cycles)[:, None] + self.interval_s * np.arange(per_cycle)
        np.testing.assert_allclose(np.array(starts_s) - NEW_YEAR_S, expected_s.ravel(), atol=0.01)
        assert sum(counts) == summary.particles == stored + totals["particles_dropped"]
        assert max(self.disk_mb) <= self.quota_mb
        assert [each.raised for each in alerts] == [True, False]
        alerted = int((alerts[0].time_utc.timestamp() - NEW_YEAR_S) // self.every_s) + 1
        assert sum(reserved.get(run, 0) for run in range(alerted - 1, alerted + 4)) >= 16
        weeks = Counter((run - 1) * self.every_s // WEEK_S for run in reserved)
        assert sorted(weeks) == list(range(int(np.ceil(self.days / 7))))
        fouled = ["fouling" in each for each in warnings]
        assert fouled[-1]
        assert fouled.index(True) / len(fouled) >= FOULING_FROM - 0.01
        return {
            "intervals": len(intervals),
            "particles": summary.particles,
            "particles with rows": stored,
            "reserved waveforms": sum(reserved.values()),
            "first fouling warning, day": round(fouled.index(True) / len(fouled) * self.days),
        }


def written_mb_per_day(folder, monkeypatch, seconds=1200):
    """The kernel's count, with default settings and no schedule, at 50 particles a second."""

    def written():
        return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["wchar"])

    node, samples = new_node(folder, variant()), np.split(water(60, rate_per_s=50).samples, 60)
    before = written()
    FastClock(monkeypatch).serve(node, lambda: samples * (seconds // 60), seconds)
    return (written() - before) / 1e6 * DAY_S / seconds


def main():
    soak = Soak()
    with tempfile.TemporaryDirectory() as scratch:
        node = Path(scratch, "soak")
        with pytest.MonkeyPatch.context() as monkeypatch:
            summary = soak.run(node, monkeypatch)
        found = soak.check(node, summary)
        started = time.monotonic()
        subprocess.run(command("edge", "status", node), check=True, capture_output=True)
        found["edge status, s"] = round(time.monotonic() - started, 2)
        with pytest.MonkeyPatch.context() as monkeypatch:
            found["written without a schedule, MB a day"] = round(
                written_mb_per_day(Path(scratch, "w"), monkeypatch)
            )
    found["most on disk, MB"] = f"{max(soak.disk_mb):.0f} of {soak.quota_mb}"
    found["memory on days 1, 90 and 180, MB"] = [round(soak.memory_mb[n]) for n in (48, soak.cycles // 2, -1)]
    for name, value in found.items():
        print(f"{name:40}{value}")


if __name__ == "__main__":
    main()
