"""Buoys, links and collectors for tests: on threads of this process, or with no broker between them."""

import json
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from edge.contracts.bundle import read_bundle
from edge.contracts.settings import is_ashore
from edge.links.mqtt.batches import next_batch
from edge.links.mqtt.messages import topic
from edge.links.service import serve_links
from edge.records.outbox import TABLES, Outbox
from edge.records.reader import Records
from edge.runtime.folder import is_running
from host.collect.collector import collect
from host.collect.ingest import Ingester
from tests.support.bundles import SEAWATER_MODEL
from tests.support.simulated_water import new_node, run_node, water

SETTINGS = """
[intervals]
length_s = 0.5
[site]
latitude = 54.18
longitude = 7.9
[[alerts]]
watch = "total"
above_per_s = 10
for_s = 1
"""


def make_buoy(folder):
    """Two runs of four intervals each, with an alert."""
    node = new_node(folder, read_bundle(SEAWATER_MODEL), SETTINGS)
    samples = water(2, rate_per_s=60, seed=1).samples
    run_node(node, [samples])
    run_node(node, [samples])
    return node


def moored(template, folder, broker, link="heartbeat_s = 0.2"):
    """A copy of the template with a link to the broker. Its name is the folder's."""
    shutil.copytree(template, folder)
    with (folder / "node.toml").open("a") as settings:
        settings.write(f'[[links]]\nto = "{broker.address}"\n{link}\n')
    return broker.admit(folder, folder.name)


def sql(node, query, *parameters):
    with closing(sqlite3.connect(node / "records.sqlite", timeout=60)) as database, database:
        return database.execute(query, parameters).fetchall()


def count(folder, table="intervals"):
    """Of a store's folder, which may not be there yet."""
    if not is_ashore(folder):
        return 0
    with Records(folder) as records:
        return records.rows(f"SELECT count(*) FROM {table}")[0][0]


def rows_of(folder):
    """By each interval's start, which no two share: its end and whether it is closed, and its sums."""
    with Records(folder) as records:
        rows = list(records.interval_rows(None, None, None))
    found = {row["start_us"]: ((row["end_us"], row["closed"]), row["statistics"]) for row in rows}
    assert len(found) == len(rows), "an interval is doubled"
    return found


def messages_of(node, name="north", rows=60):
    """All that a link would send, as (topic, payload)."""
    with Records(node) as records:
        outbox = Outbox(records)
        for stream in TABLES:
            after = 0
            while after < outbox.ends[stream]:
                payload, after = next_batch(outbox, stream, after, rows)
                yield topic(name, stream), payload


def deliver(store, messages):
    with closing(Ingester(store)) as intake:
        for message in messages:
            intake.take(*message)
        intake.commit()
        return intake.counts


def reasons(store):
    return [json.loads(path.read_text())["reason"] for path in (store / "_set-aside").glob("*.json")]


def link_once(node, to=None):
    return serve_links(node, to, True, threading.Event(), lambda: is_running(node))


def linking(node):
    return _in_background(lambda stop: serve_links(node, None, False, stop, lambda: is_running(node)))


def collecting(store, broker):
    return _in_background(lambda stop: collect(store, [broker.address], False, stop))


@contextmanager
def _in_background(work):
    stop = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(work, stop)
        try:
            yield future
        finally:
            stop.set()
            future.result()
