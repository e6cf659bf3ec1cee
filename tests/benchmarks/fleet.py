"""Time and memory to export a store by day: `python -m tests.benchmarks.fleet [NODES [PER_HOUR [FOLDER]]]`.

Each node has half a year of copies of a few simulated intervals, and a run for each, as a schedule gives.
Nodes are links to two databases, one for each of two models, so the disk is little tried.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from edge.console import format_table
from tests.host.export.nodes import FIRST, SECOND
from tests.host.web.dashboard.seasons import BEGAN, editing, restart_at
from tests.support.simulated_water import new_node, run_node, water

DAYS = 182


def make_season(folder, model, per_hour):
    node = new_node(folder, model, "[intervals]\nlength_s = 10\n[site]\nlatitude = 54\nlongitude = 8")
    run_node(node, [water(50, rate_per_s=40).samples])
    rows, numbers = restart_at(node), range(DAYS * 24 * per_hour)
    with editing(node) as database:
        database.execute("DELETE FROM samples")
        run = dict(database.execute("SELECT * FROM runs").fetchone())
        first_ns, length = int(BEGAN.timestamp()) * 10**9, rows[0]["end_frame"]
        tables = {
            "runs": (run | {"id": at + 1} for at in numbers),
            "intervals": (
                rows[at % 5] | {"id": at + 1, "run": at + 1, "first_frame": 0, "end_frame": length}
                for at in numbers
            ),
        }
        database.executescript("DELETE FROM runs; DELETE FROM anchors")
        for (table, made), like in zip(tables.items(), (run, rows[0]), strict=True):
            database.executemany(f"INSERT INTO {table} VALUES (:{', :'.join(like)})", made)
        anchors = ((at + 1, first_ns + at * 3600 * 10**9 // per_hour) for at in numbers)
        database.executemany("INSERT INTO anchors VALUES (?, 0, 0, ?, 'synchronised')", anchors)
    return node


def make_store(folder, nodes, per_hour):
    seasons = [make_season(folder / f"season-{at}", one, per_hour) for at, one in enumerate((FIRST, SECOND))]
    for at in range(nodes):
        (node := folder / "store" / f"node-{at:03}").mkdir(parents=True)
        shutil.copy(seasons[at % 2] / "node.toml", node)
        os.link(seasons[at % 2] / "records.sqlite", node / "records.sqlite")


def measured(*arguments):
    """Wall and CPU seconds, and the most megabytes that the command and its workers held together."""
    began, before, most = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN), 0
    command = psutil.Popen(["host", *map(str, arguments), "--json"], stdout=subprocess.PIPE)
    while command.poll() is None:
        with suppress(psutil.Error):
            most = max(most, sum(one.memory_info().rss for one in (command, *command.children(True))))
        time.sleep(0.2)
    assert json.load(command.stdout)["intervals"]
    cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])
    return [f"{time.perf_counter() - began:.1f}", f"{cpu_s:.1f}", f"{most / 1e6:.0f}"]


def main(nodes=200, per_hour=1, kept=None):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"], folder = scratch, Path(kept or scratch)
        if not (folder / "store").exists():
            make_store(folder, int(nodes), int(per_hour))
        rows = [["", "wall s", "CPU s", "MB"]]
        for out in (folder / "days.nc", folder / "days.csv"):
            options = "--per", "day", "--timezone", "Europe/Berlin", "--out", out
            rows.append([out.name, *measured("export", folder / "store", *options)])
        print(f"{nodes} nodes, {DAYS} days, {per_hour} intervals an hour\n{format_table(rows)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
