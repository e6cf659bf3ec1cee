"""Nodes with records of the kinds that an export meets, made from a few seconds of simulated water."""

import io
import json
import sqlite3
from contextlib import closing, redirect_stdout
from datetime import UTC, datetime

from edge.contracts.taxa import Taxon
from edge.updates.install import install_model
from host.cli.main import app
from tests.support.bundles import variant
from tests.support.simulated_water import RATE_HZ, new_node, run_node, seawater, water

FORMULA, MARKUP, MATHS = "=1+1", "<b>x</b>", "$x^{$/藻"
# In place of chaetoceros, cryptomonas, dunaliella, phaeocystis, three kinds of bead and thalassiosira.
CLASSES = (FORMULA, MARKUP, "dunaliella", "phaeocystis", MATHS, "total", "silica-10um", "thalassiosira")
TAXA = {
    "dunaliella": Taxon(name="Dunaliella salina", aphia_id=178972),
    "thalassiosira": Taxon(name="Conticribra weissflogii", aphia_id=623754),
    MARKUP: Taxon(name="Cryptomonas"),
}
FIRST = variant(classes=CLASSES, taxa=TAXA)
SECOND = variant(classes=(*CLASSES[:-1], "newcomer"), taxa={"dunaliella": TAXA["dunaliella"]})
BEGAN = datetime(2026, 6, 1, 22, 59, 58, tzinfo=UTC)
SETTINGS = """
[intervals]
length_s = 1
[site]
name = "North <i>buoy</i>"
latitude = 54.18
longitude = -7.9
depth_m = 1.5
institution = "=Institute"
[[alerts]]
watch = "total"
above_per_s = 10
for_s = 2
"""


def set_start(node, run, moment):
    """As if that run had begun then, by a synchronised clock."""
    with closing(sqlite3.connect(node / "records.sqlite")) as database, database:
        query = "UPDATE anchors SET utc_ns = ?, quality = 'synchronised' WHERE run = ?"
        database.execute(query, (int(moment.timestamp()) * 10**9, run))


def make_buoy(folder):
    """Run 1: 2 s with no model. Run 2: 4 s of FIRST from BEGAN. Run 3: 2 s of SECOND and a dead channel.

    The clock was set back after run 1, which is last in time.
    """
    samples = water(4, rate_per_s=60, seed=1).samples
    node = new_node(folder, settings=SETTINGS)
    run_node(node, [samples[: 2 * RATE_HZ]])
    install_model(node, FIRST)
    run_node(node, [samples])
    install_model(node, SECOND)
    run_node(node, [samples[: 2 * RATE_HZ] * [1, 1, 0, 1] * 1.0])
    for run, second in enumerate((20, None, 10), start=1):
        set_start(node, run, BEGAN if second is None else BEGAN.replace(hour=23, minute=0, second=second))
    return node


def make_bare(folder):
    """No model, no flow and no site."""
    node = new_node(folder)
    run_node(node, [water(1, rate_per_s=40).samples], seawater().model_copy(update={"flow": None}))
    return node


def prolong(node, run, copies, every_s):
    """Replace a run's intervals by so many copies of them in turn, one starting every so often."""
    with closing(sqlite3.connect(node / "records.sqlite")) as database, database:
        database.row_factory = sqlite3.Row
        rows = [dict(row) for row in database.execute("SELECT * FROM intervals WHERE run = ?", (run,))]
        database.execute("DELETE FROM intervals")
        frames = every_s * RATE_HZ
        made = (
            rows[at % len(rows)]
            | {"id": at + 1, "number": at, "first_frame": at * frames, "end_frame": (at + 1) * frames}
            for at in range(copies)
        )
        database.executemany(f"INSERT INTO intervals VALUES (:{', :'.join(rows[0])})", made)


def host(*arguments):
    """Run a command in this process, which spares a second of imports, and return its JSON."""
    with redirect_stdout(io.StringIO()) as output:
        app([*map(str, arguments), "--json"], standalone_mode=False)
    return json.loads(output.getvalue())


def passes_cf(path):
    from compliance_checker.runner import CheckSuite, ComplianceChecker

    CheckSuite.load_all_available_checkers()
    return ComplianceChecker.run_checker(str(path), ["cf:1.11"], 0, "strict") == (True, False)
