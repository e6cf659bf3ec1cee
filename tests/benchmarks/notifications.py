"""Alerts by e-mail and webhook: how soon they come, what kills do to them, and what a sweep costs."""

import logging
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

from edge.console import format_table
from host.notify.review import review_node
from host.store.settings import StoreSettings
from tests.support.chaos import notify_under_kills, notifying, raise_alert, repeats_without_a_kill
from tests.support.fleet import count, linking, make_buoy, moored
from tests.support.inboxes import MailServer, Webhook
from tests.support.mosquitto import Mosquitto, eventually

KILLS, TIMED_ALERTS, FLEET = 50, 15, 200


def delays_s(node, store, broker, inboxes):
    """From each alert's row appearing in a store of FLEET nodes, to its arrival at each service."""
    for number in range(1, FLEET):
        shutil.copytree(store / node.name, store / f"node-{number}")
    (store / ".notices.sqlite").unlink()
    delays = []
    with notifying(store, broker, inboxes):
        for number in range(1000, 1000 + TIMED_ALERTS):
            before, text = count(store / node.name, "alerts"), raise_alert(node, number)
            eventually(lambda before=before: count(store / node.name, "alerts") > before)
            ashore_at = time.monotonic()
            arrivals = [eventually(lambda box=box, text=text: box.holding(text))[0] for box in inboxes]
            delays.append([one.at - ashore_at for one in arrivals])
    return np.transpose(delays)


def main():
    logging.getLogger("mail.log").setLevel(logging.ERROR)
    with (
        tempfile.TemporaryDirectory() as scratch,
        Mosquitto(Path(scratch, "broker")) as broker,
        MailServer() as mail,
        Webhook() as hook,
    ):
        folder, inboxes = Path(scratch), [mail, hook]
        os.environ["POLARPULSE_CONFIG"] = str(broker.admit(folder / "config", "shore"))
        node, store = moored(make_buoy(folder / "template"), folder / "north", broker), folder / "store"
        with linking(node):
            texts, kills = notify_under_kills(node, store, broker, inboxes, seed=0, kills=KILLS)
            rows = [
                ["alerts that arrived", *(sum(bool(box.holding(each)) for each in texts) for box in inboxes)],
                ["repeats", *(sum(len(box.holding(each)) - 1 for each in texts) for box in inboxes)],
                [
                    "repeats with no kill between",
                    *(sum(repeats_without_a_kill(box, each, kills) for each in texts) for box in inboxes),
                ],
            ]
            delays = delays_s(node, store, broker, inboxes)
        rows.append(["median delay, s", *(f"{np.median(each):.1f}" for each in delays)])
        rows.append(["longest delay, s", *(f"{each.max():.1f}" for each in delays)])
        print(format_table([[f"{len(texts)} alerts, {KILLS} kills", "e-mail", "webhook"], *rows]))
        started = time.process_time()
        for each in store.glob("no*"):
            review_node(each, StoreSettings())
        print(f"A sweep of {FLEET} nodes takes {time.process_time() - started:.1f} s of CPU.")


if __name__ == "__main__":
    main()
