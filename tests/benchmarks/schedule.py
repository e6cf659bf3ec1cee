"""Reports and exports of six months on a schedule: 8,640 copies of a simulated run of three minutes."""

import resource
import sys
import tempfile
from pathlib import Path

from edge.console import format_table
from host.collect.iridium import collect_payloads
from hw_sim.testing import Modem
from tests.support.commands import run
from tests.support.scheduled import CYCLE_S, NAME, IridiumBuoy, add_cycles, one_cycle


def cpu_s(*arguments):
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    run("host", *arguments)
    return f"{sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before:.1f}"


def by_satellite(folder, cycles):
    """A buoy's folder on shore, after a summary an hour."""
    node = one_cycle(folder / "sender", interval_s=60, rate_per_s=2)
    with Modem() as modem:
        buoy = IridiumBuoy(node, modem)
        for _ in range(cycles // 2):
            add_cycles(node, 2)
            buoy.wait(2 * CYCLE_S)
            buoy.send()
    (folder / "payloads.hex").write_text("\n".join(payload.hex() for payload in modem.delivered))
    collect_payloads(folder / "store", [folder / "payloads.hex"])
    print(
        f"{len(modem.delivered):,} messages, {sum(map(len, modem.delivered)) * 48 / cycles:,.0f} bytes a day"
    )
    return folder / "store" / NAME


def main(cycles=8640, kept=None):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(kept or scratch)
        node = one_cycle(folder / "node", interval_s=60, rate_per_s=2)
        add_cycles(node, cycles - 1, ["blocks"])
        ashore = by_satellite(folder, cycles)
        day = ["--start", "2026-06-02", "--end", "2026-06-03"]
        rows = [["CPU s", "node", "Iridium only"]]
        for command, out, *options in [
            ["report", "all.html"],
            ["report", "day.html", *day],
            ["export", "days.csv", "--per", "day"],
            ["export", "hours.nc", "--per", "hour"],
            ["export", "intervals.parquet", "--per", "interval"],
            ["export", "day.parquet", *day],
            ["export", "particles.parquet"],
        ]:
            sources = [node, ashore] if command == "report" or "--per" in options else [node]
            costs = [cpu_s(command, one, "--out", folder / f"{one.name}-{out}", *options) for one in sources]
            rows.append([" ".join([command, out, *options]), *costs, "-"][:3])
    print(format_table(rows))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]), *sys.argv[2:])
