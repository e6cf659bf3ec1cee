"""Broker, link and collector as real processes, killed at random."""

import random
import subprocess
import time
from collections import Counter

from tests.support.commands import command
from tests.support.fleet import count
from tests.support.mosquitto import eventually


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
