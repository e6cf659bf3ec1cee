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
from edge.contracts.readings import QUANTITIES
from edge.quantify.interval_sums import IntervalSums
from edge.quantify.readings import ReadingMeans
from tests.host.export.nodes import FIRST, SECOND, host, passes_cf
from tests.host.export.sized import Rig
from tests.host.web.dashboard.seasons import BEGAN, editing, restart_at
from tests.support import commands
from tests.support.simulated_water import new_node, run_node, seawater, water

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
    command = psutil.Popen(commands.command("host", *arguments, "--json"), stdout=subprocess.PIPE)
    while command.poll() is None:
        with suppress(psutil.Error):
            most = max(most, sum(one.memory_info().rss for one in (command, *command.children(True))))
        time.sleep(0.2)
    assert json.load(command.stdout)["nodes"]
    cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])
    return [f"{time.perf_counter() - began:.1f}", f"{cpu_s:.1f}", f"{most / 1e6:.0f}"]


def check_shapes(folder):
    """Each shape of file, with every kind of variable, through the IOOS compliance checker."""
    rig = Rig(folder, seawater())
    (classes := folder / "classes.toml").write_text("[dunaliella]\nbiovolume_um3 = 480\ncarbon_pg = 70")
    for at, (model, height) in enumerate(((FIRST, "depth_m"), (SECOND, "depth_m"), (None, "height_m"))):
        settings = f"[intervals]\nlength_s = {2 + at}\n[site]\nlatitude = 54\nlongitude = {at}\n{height} = 2"
        node = new_node(folder / "small" / f"node-{at}", model, settings)
        run_node(node, [water(6, rate_per_s=40).samples], rig.instrument)
        with editing(node) as database:
            for row in database.execute("SELECT id, statistics FROM intervals").fetchall():
                sums = IntervalSums(rig.instrument, model and model.manifest, row["statistics"])
                means = ReadingMeans()
                means.add({name: (one.lowest + one.highest) / 2 for name, one in QUANTITIES.items()})
                means.enter(sums)
                database.execute("UPDATE intervals SET statistics = ? WHERE id = ?", (sums.pack(), row["id"]))
    for source, per, volume in (
        ("", "day", "L"),
        ("", "interval", "m3"),
        ("node-0", "hour", "cm3"),
        ("node-2", "interval", "mL"),
    ):
        options = "--per", per, "--per-volume", volume, "--sizes", "--classes", classes
        host("export", folder / "small" / source, "--out", folder / "shape.nc", *options)
        assert passes_cf(folder / "shape.nc"), (source, per)


def main(nodes=200, per_hour=1, kept=None):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"], folder = scratch, Path(kept or scratch)
        if not (folder / "store").exists():
            make_store(folder, int(nodes), int(per_hour))
        rows = [["", "wall s", "CPU s", "MB"]]
        for command, name in (("export", "days.nc"), ("export", "days.csv"), ("report", "days.html")):
            options = ["--timezone", "Europe/Berlin", "--out", folder / name]
            options += ["--per", "day"] * (command == "export")
            rows.append([name, *measured(command, folder / "store", *options)])
        print(f"{nodes} nodes, {DAYS} days, {per_hour} intervals an hour\n{format_table(rows)}")
        check_shapes(Path(scratch))


if __name__ == "__main__":
    main(*sys.argv[1:])
