"""Random histories of one buoy's name, through real SQLite, a real broker and a simulated modem.

POLARPULSE_HISTORIES sets how many are tried.
"""

import os
import shutil
import socket
import sqlite3
import sys
import tempfile
from contextlib import ExitStack, closing, suppress
from itertools import count
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from edge.contracts.errors import PolarpulseError
from edge.contracts.settings import is_ashore, read_settings
from edge.links.mqtt import link as mqtt
from edge.links.mqtt.connection import Connection, LinkDown
from edge.records.reader import Records
from edge.records.satellite import read_alerts
from edge.runtime.run import AcquisitionRun
from edge.updates.signing import owner_public_key, trust_owner
from host.collect.iridium import collect_payloads
from host.deploy import mqtt as deploy
from hw_sim.testing import Modem
from tests.host.export.nodes import host
from tests.support.fleet import collecting, link_once, rows_of, sql
from tests.support.scheduled import IridiumBuoy
from tests.support.simulated_water import RATE_HZ, Replay, intervals_of, new_node, seawater, water

SETTINGS = """
name = "north"
[intervals]
length_s = 0.25
[[alerts]]
watch = "total"
above_per_s = 1
for_s = 0
[[links]]
to = "{address}"
waveforms_kb_per_day = 0
"""
NODES = st.integers(0, 2)
# A node tries a link that does not connect twelve times before it goes back to the one that did.
MOST_ATTEMPTS = 30


class Killed(BaseException):
    pass


def alerts_of(folder):
    with Records(folder) as records:
        return records.alerts()


class Histories(RuleBasedStateMachine):
    def __init__(self, broker, modem, dead_address, samples, folder):
        super().__init__()
        self.broker, self.modem, self.dead_address, self.samples = broker, modem, dead_address, samples
        self.folder, self.names = Path(tempfile.mkdtemp(dir=folder)), count()
        self.store, self.ashore = self.folder / "store", self.folder / "store/north"
        self.collector, self.is_collecting = ExitStack(), False
        self.target = f"{broker.address}/north"
        self.kill_broker()
        node = new_node(self.folder / "node", settings=SETTINGS.format(address=broker.address))
        trust_owner(broker.admit(node, "north"), owner_public_key())
        self.nodes, self.backups, self.uptime_s = [node], [], 0
        # Every state in which an interval was ever seen: by start and end, its sums and its particles.
        self.recorded, self.alerts = {}, set()
        # What must be ashore: the end of each interval by its start.
        self.confirmed, self.summarised = {}, {}

    def node(self, at):
        return self.nodes[at % len(self.nodes)]

    def databases(self, node):
        return [*sorted(node.glob("damaged/*")), node]

    def note_records(self, folder):
        for (start, (end, sums)), one in zip(rows_of(folder).items(), intervals_of(folder), strict=True):
            self.recorded[start, end] = sums, one.total.count
        self.alerts.update(alerts_of(folder))

    def expect(self, expected, node):
        for folder in self.databases(node):
            for start, (end, _) in rows_of(folder).items():
                expected[start] = max(end, expected.get(start, ()))

    def copy(self, node):
        copy = self.folder / str(next(self.names))
        shutil.copytree(
            node, copy, ignore=lambda at, _: ["records.sqlite-wal", "records.sqlite-shm"] * (Path(at) == node)
        )
        with (
            closing(sqlite3.connect(node / "records.sqlite")) as old,
            closing(sqlite3.connect(copy / "records.sqlite")) as new,
        ):
            old.backup(new)
        return copy

    @initialize()
    def deploy(self):
        """The shore is past the first backup already, so that any restore or clone forks the history."""
        self.run(0, 5, "backup")
        self.start_or_stop_collector()
        self.run(0, 3, None)
        self.link(0)

    @rule(at=NODES, length=st.integers(2, 7), midway=st.sampled_from([None, "backup", "kill", "damage"]))
    def run(self, at, length, midway):
        folder, copies = self.node(at), []
        step, first = RATE_HZ // 7, next(self.names) * 997 % RATE_HZ

        def signal():
            for number in range(length):
                yield self.samples[first + number * step :][:step]
                if midway and number == length // 2:
                    node._submit()
                    node._writer.flush()
                    copies.append(self.copy(folder))
                    if midway == "damage":
                        sql(folder, "DROP TABLE gaps")
                        node._commit.gaps.append((0, 0))

        node = AcquisitionRun(folder, read_settings(folder), Replay(seawater(), signal()))
        node.run()
        for each in (*copies, *self.databases(folder)):
            self.note_records(each)
        if midway == "backup":
            self.backups += copies
        elif midway == "kill":
            self.put_database(copies[0], folder)

    def put_database(self, source, node):
        for path in node.glob("records.sqlite*"):
            path.unlink()
        shutil.copyfile(source / "records.sqlite", node / "records.sqlite")

    @rule(at=NODES)
    def back_up(self, at):
        self.backups.append(self.copy(self.node(at)))

    @rule(at=NODES, backup=st.integers(0, 9), only_database=st.booleans())
    def restore(self, at, backup, only_database):
        source, node = self.backups[backup % len(self.backups)], self.node(at)
        if only_database:
            self.put_database(source, node)
        else:
            shutil.rmtree(node)
            shutil.copytree(source, node)
        self.run(at, 3, None)

    @precondition(lambda self: len(self.nodes) < 3)
    @rule(at=NODES)
    def clone(self, at):
        self.nodes.append(self.copy(self.node(at)))

    @rule(at=NODES)
    def link(self, at):
        self.linked(at)

    def linked(self, at):
        node = self.node(at)
        with pytest.MonkeyPatch.context() as patch, suppress(LinkDown):
            patch.setattr(mqtt, "RECEIPT_S", 0.5 * self.is_collecting)
            results = link_once(node)
            if any(result["confirmed"] for result in results):
                self.expect(self.confirmed, node)
                assert {*alerts_of(node)} <= {*alerts_of(self.ashore)}, "an alert is lost"
            return results
        return []

    @rule(at=NODES, messages=st.integers(2, 6), arrives=st.booleans())
    def kill_link(self, at, messages, arrives):
        publish, numbers = Connection.publish, count()

        def dying(connection, topic, *rest, **options):
            is_last = "/to/" not in topic and next(numbers) == messages
            if arrives or not is_last:
                publish(connection, topic, *rest, **options)
            if is_last:
                connection.flush()
                raise Killed

        with pytest.MonkeyPatch.context() as patch, suppress(Killed):
            patch.setattr(Connection, "publish", dying)
            self.link(at)

    @rule()
    def start_or_stop_collector(self):
        self.collector.close()
        self.is_collecting = not self.is_collecting
        if self.is_collecting:
            self.collector.enter_context(collecting(self.store, self.broker))

    @rule()
    def kill_broker(self):
        """It loses all that it held."""
        self.broker.kill()
        self.broker.start()

    @rule(at=NODES)
    def send_by_satellite(self, at):
        buoy, before = IridiumBuoy(self.node(at), self.modem, bytes_per_day=10**6), len(self.modem.delivered)
        while True:
            self.uptime_s += 4000
            buoy.now = buoy.now._replace(uptime_s=self.uptime_s)
            if not buoy.send():
                break
        payloads = self.folder / "payloads.hex"
        payloads.write_text("\n".join(each.hex() for each in self.modem.delivered[before:]))
        collect_payloads(self.store, [payloads])
        self.expect(self.summarised, self.node(at))

    @rule(at=NODES, change=st.sampled_from(["harmless", "dead broker", "no link", "no updates", "rollback"]))
    def configure(self, at, change):
        setting = {
            "harmless": f"storage.commit_interval_s={next(self.names)}",
            "dead broker": f'links=[{{to="{self.dead_address}"}}]',
            "no link": "links=[]",
            "no updates": f'links=[{{to="{self.broker.address}", updates_mb_per_day=0}}]',
        }
        with suppress(PolarpulseError):
            if change == "rollback":
                host("rollback", "--to", self.target, "--configuration")
            else:
                host("configure", "--to", self.target, "--set", setting[change])
        self.link(at)

    @invariant()
    def nothing_is_lost_doubled_or_misdated(self):
        if not is_ashore(self.ashore):
            assert not self.confirmed
            return
        rows = rows_of(self.ashore)
        for start, (end, sums) in rows.items():
            assert self.recorded.get((start, end), [None])[0] == sums, "an interval is misdated"
        for start, end in self.confirmed.items():
            assert rows.get(start, [()])[0] >= end, "a confirmed interval is lost"
        alerts = alerts_of(self.ashore)
        assert len(alerts) == len(self.alerts.intersection(alerts)), "an alert is doubled or misdated"
        if not self.is_collecting:
            ends = self.summarised | {
                start: max(end, self.summarised.get(start, ())) for start, (end, _) in rows.items()
            }
            particles = sum(self.recorded[each][1] for each in ends.items())
            assert sum(one.total.count for one in intervals_of(self.ashore)) == particles
            with Records(self.ashore) as records:
                assert len(alerts) <= len(read_alerts(records)) <= len(self.alerts)

    def teardown(self):
        """In the end every node is heard, has all its records confirmed, and would take an update."""
        with self.collector:
            if self.backups and not sys.exc_info()[0]:
                if not self.is_collecting:
                    self.start_or_stop_collector()
                for at, node in enumerate(self.nodes):
                    assert any(self.is_in_touch(at) for _ in range(MOST_ATTEMPTS)), f"{node} is stranded"
                self.start_or_stop_collector()
                self.nothing_is_lost_doubled_or_misdated()
        shutil.rmtree(self.folder)

    def is_in_touch(self, at):
        is_confirmed = any(result["confirmed"] for result in self.linked(at))
        links = read_settings(self.node(at)).links
        return is_confirmed and any(
            link.to == self.broker.address and link.updates_mb_per_day for link in links
        )


@pytest.fixture
def new_history(broker, tmp_path, monkeypatch):
    monkeypatch.setattr(deploy, "ONLINE_WAIT_S", 0)
    samples = water(2, rate_per_s=100, seed=1).samples
    # Bound but not listening, so that nothing else can answer there.
    with Modem() as modem, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        yield lambda: Histories(broker, modem, f"mqtt://127.0.0.1:{dead.getsockname()[1]}", samples, tmp_path)


def test_no_history_loses_doubles_or_misdates_an_interval_or_strands_a_node(new_history):
    examples = int(os.environ.get("POLARPULSE_HISTORIES", "3"))
    chosen = settings(max_examples=examples, stateful_step_count=20, phases=[Phase.generate])
    run_state_machine_as_test(new_history, settings=chosen)


def test_nor_does_one_with_every_turn_that_a_few_random_ones_may_miss(new_history):
    history = new_history()
    try:
        for name, *arguments in [
            ("deploy",),
            ("restore", 0, 0, False),
            ("link", 0),
            ("clone", 0),
            ("run", 0, 5, "backup"),
            ("restore", 1, 1, True),
            # The beginning of an interval comes before the whole, and by satellite after it.
            ("link", 1),
            ("start_or_stop_collector",),
            ("send_by_satellite", 0),
            ("send_by_satellite", 1),
            ("run", 1, 5, "damage"),
            ("kill_link", 1, 4, True),
            ("kill_broker",),
            ("send_by_satellite", 1),
            ("run", 0, 5, "damage"),
            ("run", 0, 5, "kill"),
            ("configure", 0, "dead broker"),
            ("configure", 1, "no link"),
            ("configure", 1, "no updates"),
            ("configure", 1, "rollback"),
        ]:
            getattr(history, name)(*arguments)
            history.nothing_is_lost_doubled_or_misdated()
    finally:
        history.teardown()
