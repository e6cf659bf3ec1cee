"""How long the dashboard takes to open six months of intervals, and to explore a million pulses.

`python -m tests.benchmarks.dashboard [SCREENSHOT.png]`. The season is copies of a few simulated minutes.
"""

import math
import os
import random
import statistics
import sys
import tempfile
import time
from functools import partial
from itertools import count
from pathlib import Path

import psutil

from edge.console import format_table
from edge.contracts.intervals import QcFlag
from edge.records.reader import Records
from host.store.intervals import IntervalStore
from host.training.models import load_model
from host.web.dashboard.app import create_app
from tests.host.web.browser import chromium, served, texts, visit
from tests.host.web.dashboard.seasons import MINUTE, add_minutes, editing, restart_at
from tests.support.simulated_water import new_node, run_node, water

DAYS, DAY = 182, 1440
BLOOM_DAY, OUTAGE_DAYS, FOULED_FROM_DAY = 62, range(110, 118), 165
SETTINGS = """
[site]
name = "Outer fairway"
[[alerts]]
watch = "phaeocystis"
above_per_ml = 5000
"""


def make_season(folder):
    """A bloom that ends up crowding the beam, an outage and fouling."""
    node = new_node(folder, load_model("seawater"), SETTINGS)
    blooms_per_s = (0, 5, 20, 60, 150, 900)
    for seed, per_s in enumerate(blooms_per_s):
        run_node(node, [water(60, rate_per_s=20, added_per_s={"phaeocystis": per_s}, seed=seed).samples])
    rows = [row | {"run": 1, "source": row["run"]} for row in restart_at(node) if row["number"] == 0]
    fouled, rng = rows[0] | {"faults": int(QcFlag.FOULING)}, random.Random(0)

    def row_at(minute):
        day = minute / DAY
        bloom = 4.2 * math.exp(-(((day - BLOOM_DAY) / 13) ** 2)) + 0.6 * (1 + math.sin(day / 2.3)) * (
            day > 80
        )
        return fouled if day > FOULED_FROM_DAY else rows[min(int(bloom + 0.85 * rng.random()), 5)]

    made = {at: row_at(at) for at in range(DAYS * DAY) if at // DAY not in OUTAGE_DAYS}
    add_minutes(node, made, made.get)
    with editing(node) as database:
        # Every other hour has the sample of its minute, which makes a million pulses.
        database.executescript("CREATE TEMP TABLE kept AS SELECT * FROM samples; DELETE FROM samples")
        others = "layer, layout, population, pulses, measured, waveforms"
        copy = f"INSERT INTO samples SELECT NULL, 1, size, ?, {others} FROM kept WHERE run = ? AND NOT number"
        database.executemany(copy, [(at, made[at]["source"]) for at in made if at % 128 == 0])
        name = "phaeocystis above 5,000 per mL"
        for day, raised, message in ((50, True, name), (77, False, f"no longer {name}")):
            database.execute(
                "INSERT INTO alerts VALUES (NULL, 1, ?, ?, ?, ?)", (day * DAY * MINUTE, name, raised, message)
            )
        database.execute("DELETE FROM alerts WHERE frame < ?", (DAY * MINUTE,))
        database.execute("DELETE FROM memory")
    return node


def timed(work):
    wall_s, cpu_s = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - wall_s, time.process_time() - cpu_s


def timed_in(browser, work):
    """The CPU time is the server's and that of the page's main thread, which follow one another."""
    server = next(one for one in psutil.Process().children() if "dashboard" in one.cmdline())

    def spent():
        metrics = browser.execute_cdp_cmd("Performance.getMetrics", {})["metrics"]
        return {one["name"]: one["value"] for one in metrics} | {"server": sum(server.cpu_times()[:2])}

    before, (wall_s, _), after = spent(), timed(work), spent()
    # A new page counts from zero.
    is_same_page = before["NavigationStart"] == after["NavigationStart"]
    page_s = after["TaskDuration"] - before["TaskDuration"] * is_same_page
    return wall_s, after["server"] - before["server"] + page_s


def median_of(work, timer=timed):
    return [statistics.median(column) for column in zip(*(timer(work) for _ in range(5)), strict=True)]


def draw_gate(browser, plot, reaches):
    """From closing a round gate of 60 corners until its plots, counts, history and waveforms are drawn."""
    script = """const [plot, reach] = [all(".plot")[arguments[0]], arguments[1]];
        const sides = ["x", "y"].map((name) => Math.max(...plot.view.scale(name).range()));
        const corner = (_, at) => [Math.cos, Math.sin].map((f, i) => sides[i] * (0.5 + reach * f(at / 9.55)));
        stroke = { plot, corners: Array.from({ length: 60 }, corner) };
        return closeGate()"""
    browser.execute_script(script, plot, next(reaches))


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        node = make_season(Path(folder) / "north")
        client = create_app(node).test_client()

        def page(query=""):
            assert client.get(f"/buoy/north{query}").status_code == 200

        with Records(node) as records:
            print(f"{records.rows('SELECT count(*) FROM intervals')[0][0]:,} intervals")
            times = {
                "read_intervals by day, no page": timed(
                    lambda: list(IntervalStore(records).intervals(step="day"))
                )
            }
        times["page, first ever: no sums yet"] = timed(page)
        client.get("/vega.js")
        times["page, six months"] = median_of(page)
        times["page, last 7 days"] = median_of(lambda: page("?last=7d"))
        times["page, last 24 hours"] = median_of(lambda: page("?last=24h"))
        with served(node) as address, chromium(1280, 1350) as browser:
            browser.get("about:blank")
            browser.execute_cdp_cmd("Performance.enable", {"timeDomain": "threadTicks"})
            timer = partial(timed_in, browser)
            times["Chromium, first after a restart"] = timer(lambda: visit(browser, address))
            times["Chromium, six months"] = median_of(lambda: visit(browser, address), timer)
            if sys.argv[1:]:
                browser.save_screenshot(sys.argv[1])
            explore = f"{address}buoy/north/explore"
            times["Explore, first: reads the sample"] = timer(lambda: visit(browser, explore))
            times["Explore, again"] = median_of(lambda: visit(browser, explore), timer)
            print(texts(browser, "#count")[0])
            for name, plot, reach in (("embedding", 0, 0.15), ("two measurements", 1, 0.15), ("all", 1, 0.5)):
                found = median_of(partial(draw_gate, browser, plot, count(reach, 0.01)), timer)
                times[f"gate on {name}, {texts(browser, '#count b')[0]}"] = found
                visit(browser, explore)
            times["Explore, what has grown"] = timer(lambda: visit(browser, f"{explore}?colour=growth"))
    rows = [[name, *(f"{each:.2f}" for each in pair)] for name, pair in times.items()]
    print(format_table([["", "wall s", "CPU s"], *rows]))


if __name__ == "__main__":
    main()
