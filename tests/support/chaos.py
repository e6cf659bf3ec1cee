"""Broker, link and collector as real processes, killed at random."""

import random
import subprocess
import time
from collections import Counter
from contextlib import contextmanager
from itertools import pairwise

from host.notify.notifier import GATHER_S
from tests.support.commands import command
from tests.support.fleet import count
from tests.support.mosquitto import eventually
from tests.support.scheduled import add_alert


class RandomKiller:
    def __init__(self, node, store, broker, seed):
        self.kills = Counter()
        self._ashore, self._broker, self._chance = store / node.name, broker, random.Random(seed)
        self._commands = {
            "link": command("edge", "link", node),
            "collector": command("host", "collect", store, "--from", broker.address),
        }
        self._processes = {}

    def __enter__(self):
        for name in self._commands:
            self._start(name)
        return self

    def __exit__(self, *_):
        for process in self._processes.values():
            process.terminate()
        self.exit_codes = [process.wait() for process in self._processes.values()]

    def kill_in_rounds(self, rounds):
        """Each round kills all three in some order, each while intervals are coming ashore."""
        for _ in range(rounds):
            for victim in self._chance.sample(["broker", *self._commands], 3):
                before = count(self._ashore)
                eventually(lambda before=before: count(self._ashore) > before)
                time.sleep(self._chance.uniform(0, 0.3))
                self.kills[victim] += 1
                if victim == "broker":
                    self._broker.kill()
                    self._broker.start()
                else:
                    self._processes[victim].kill()
                    self._processes[victim].wait()
                    self._start(victim)

    def _start(self, name):
        self._processes[name] = subprocess.Popen(self._commands[name], stdout=subprocess.DEVNULL)


def notify_under_kills(node, store, broker, inboxes, seed, kills):
    """Before each kill of the collector, an alert is raised and the services fail at random.

    The node's link must be running. Returns the alerts' texts, and a moment between each two collectors.
    """
    chance, texts, between = random.Random(seed), [], []
    for number in range(kills + 1):
        is_last = number == kills
        for inbox in inboxes:
            inbox.on_message = None
            inbox.failure = None if is_last else chance.choice([None, None, "refuse", "hang up"])
        # It sends nothing sooner, and by then the services have dealt with what the last one sent.
        between.append(time.monotonic() + GATHER_S)
        with notifying(store, broker, inboxes) as collector:
            working = [inbox for inbox in inboxes if not inbox.failure]
            # The worst moment is when a service has a message, and the collector does not know that yet.
            if is_aimed := not is_last and working and chance.random() < 0.5:
                chance.choice(working).on_message = collector.kill
            texts.append(raise_alert(node, number))
            if is_last:
                eventually(lambda: all(inbox.holding(text) for inbox in inboxes for text in texts))
            elif is_aimed:
                collector.wait(240)
            else:
                time.sleep(chance.uniform(0, 3))
    return texts, between[1:]


@contextmanager
def notifying(store, broker, inboxes):
    urls = [word for inbox in inboxes for word in ("--notify", inbox.url)]
    words = command("host", "collect", store, "--from", broker.address, *urls)
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as collector:
        try:
            assert any("collecting" in line for line in collector.stderr)
            yield collector
        finally:
            collector.kill()


def raise_alert(node, number):
    add_alert(node, f"bloom-{number}", True, run=2)
    return f"bloom-{number}: alert raised"


def repeats_without_a_kill(inbox, text, kills):
    times = [one.at for one in inbox.holding(text)]
    return sum(not any(one < kill < other for kill in kills) for one, other in pairwise(times))
