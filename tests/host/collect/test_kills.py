import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from signal import SIGTERM

import numpy as np

from edge.records.reader import Records
from edge.records.shore.folder import read_contact
from edge.runtime.folder import locked
from tests.support.chaos import RandomKiller, notify_under_kills, repeats_without_a_kill
from tests.support.fleet import count, linking
from tests.support.inboxes import MailServer, Webhook
from tests.support.mosquitto import eventually
from tests.support.simulated_water import intervals_of, run_node, water


def test_killing_broker_link_or_collector_loses_nothing_and_repeats_nothing(north, broker, store):
    with (north / "node.toml").open("a") as settings:
        settings.write("[storage]\ncommit_interval_s = 0.2\n")
    finished, blocks = threading.Event(), []

    def signal():
        for block in cycle(np.split(water(2, rate_per_s=30).samples, 4)):
            if finished.wait(0.25):
                return
            blocks.append(len(block))
            yield block

    with locked(north), ThreadPoolExecutor(1) as thread, RandomKiller(north, store, broker, seed=1) as killer:
        run = thread.submit(run_node, north, signal())
        try:
            killer.kill_in_rounds(rounds=2)
        finally:
            finished.set()
        run.result()
        recorded = intervals_of(north)
        eventually(lambda: count(store / "north") >= len(recorded))
    # The last victim may be ended again before it has set its handlers.
    assert set(killer.exit_codes) <= {0, -SIGTERM}
    assert intervals_of(store / "north") == recorded
    assert read_contact(store / "north").heartbeat["running"]
    with Records(north) as records, Records(store / "north") as ashore:
        assert ashore.alerts() == records.alerts()
        last_run = records.totals()["last_run"]
    assert (last_run["samples_read"], last_run["samples_lost"]) == (sum(blocks), 0)


def test_every_alert_is_told_though_the_collector_is_killed_and_services_fail(north, broker, store):
    with MailServer() as mail, Webhook() as hook, linking(north):
        texts, kills = notify_under_kills(north, store, broker, [mail, hook], seed=23, kills=2)
    for inbox in (mail, hook):
        assert [repeats_without_a_kill(inbox, text, kills) for text in texts] == [0, 0, 0]
        assert inbox.holding("total above 10 per s: alert raised")
