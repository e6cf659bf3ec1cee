"""What a day's reports weigh, what collecting a fleet's costs, and a long storm of kills. All simulated.

python -m tests.benchmarks.collect [bytes] [fleet] [storm]
"""

import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from edge.console import format_table
from edge.contracts.links import MqttLink
from edge.contracts.messages import to_json
from edge.links.context import read_health
from edge.links.mqtt.batches import BATCH_ROWS
from edge.records.reader import Records
from edge.runtime.folder import create_node
from host.training.models import load_model
from tests.host.export.nodes import prolong
from tests.support.chaos import RandomKiller
from tests.support.commands import command, run_json
from tests.support.fleet import count, messages_of, sql
from tests.support.mosquitto import Mosquitto, eventually
from tests.support.simulated_water import intervals_of, new_node, run_node, water

BUOYS = 200
# One-minute intervals in a day, and how many go in one message.
DAYS = {
    "5 minutes in every 30, as a backlog": (240, BATCH_ROWS),
    "5 minutes in every 30, each on its own": (240, 1),
    "continuous, as a backlog": (1440, BATCH_ROWS),
    "continuous, each on its own": (1440, 1),
}


@cache
def a_day(folder, intervals, rows):
    """The messages of a buoy with the shipped model, at 50 particles a second, without waveforms."""
    node = folder / "day"
    if not node.exists():
        run_node(new_node(node, load_model("seawater")), [water(180, rate_per_s=50, seed=1).samples])
        sql(node, "DELETE FROM waveforms")
    prolong(node, 1, intervals, 60)
    return [(source.rpartition("/")[2], payload) for source, payload in messages_of(node, rows=rows)]


def weigh(folder):
    link = MqttLink(to="mqtts://localhost")
    table = [["payload of one buoy", "kB a day"]]
    for name, shape in DAYS.items():
        sizes = Counter()
        for kind, payload in a_day(folder, *shape):
            sizes[kind] += len(payload)
        table.append([name, f"{sizes['interval'] / 1000:,.0f}"])
    # The positions, the database's name and the count of updates add about this much.
    heartbeat = len(to_json(read_health(folder / "day", True))) + 400
    table.append(["heartbeats", f"{heartbeat * 86.4 / link.heartbeat_s:,.0f}"])
    table.append(["waveforms, at most", f"{link.waveforms_kb_per_day:,.0f}"])
    table.append(["once: model, and settings", f"{sizes['model'] / 1000:.0f} and {sizes['run'] / 1000:.1f}"])
    print(format_table(table))


def publish_in_turn(broker, names, messages):
    """As a fleet does, so that the collector cannot finish one buoy before it begins the next."""
    with ExitStack() as connected:
        clients = {name: connected.enter_context(broker.client(name)) for name in names}
        for kind, payload in messages:
            for name, client in clients.items():
                client.publish(f"polarpulse/{name}/{kind}", payload)
            for client in clients.values():
                client.flush()


def fleet(folder):
    """The day waits at the broker, and the whole command is timed."""
    names = [f"buoy-{number}" for number in range(BUOYS)]
    table = [[f"a day of {BUOYS} buoys", "messages", "intervals", "CPU s", "wall s"]]
    for number, (name, shape) in enumerate(DAYS.items()):
        messages, store = a_day(folder, *shape), folder / f"store-{number}"
        with Mosquitto(folder / f"broker-{number}", names) as broker:
            broker.admit(folder / "config", "shore")
            collect = ("host", "collect", store, "--from", broker.address, "--once")
            run_json(*collect)
            publish_in_turn(broker, names, messages)
            cpu_s, began = _children_cpu_s(), time.monotonic()
            stored = run_json(*collect)["interval"]
            cpu_s, wall_s = _children_cpu_s() - cpu_s, time.monotonic() - began
        assert stored == BUOYS * shape[0], stored
        print(f"{name}: {cpu_s:.1f} CPU s, {wall_s:.1f} s", file=sys.stderr)
        shutil.rmtree(store)
        table.append([name, f"{BUOYS * len(messages):,}", f"{stored:,}", f"{cpu_s:.1f}", f"{wall_s:.1f}"])
    print(format_table(table))


def storm(folder, rounds=15):
    """The node reads a pipe that is fed in real time."""
    node, store = folder / "north", folder / "store"
    create_node(node, "seawater")
    with Mosquitto(folder / "broker") as broker:
        broker.admit(node, "north")
        broker.admit(folder / "config", "shore")
        (node / "node.toml").write_text(
            "[intervals]\nlength_s = 0.2\n[storage]\ncommit_interval_s = 0.2\n"
            f'[[links]]\nto = "{broker.address}"'
        )
        stream = subprocess.Popen(command("hw-sim", "stream", "--real-time"), stdout=subprocess.PIPE)
        arguments = command("edge", "run", node, "--source", "-", "--json")
        with stream, subprocess.Popen(arguments, stdin=stream.stdout, stdout=subprocess.PIPE) as running:
            try:
                with RandomKiller(node, store, broker, seed=2) as killer:
                    killer.kill_in_rounds(rounds)
                    running.terminate()
                    summary = json.loads(running.stdout.read())
                    recorded = intervals_of(node)
                    eventually(lambda: count(store / "north") >= len(recorded))
            finally:
                running.kill()
                stream.kill()
    with Records(store / "north") as records:
        distinct = records.rows("SELECT count(DISTINCT number) FROM intervals")[0][0]
    table = [
        ["kills", killer.kills.total()],
        ["intervals on the node", len(recorded)],
        ["ashore, and distinct", f"{count(store / 'north')}, {distinct}"],
        ["all figures equal", intervals_of(store / "north") == recorded],
        ["samples read, lost", f"{summary['samples_read']:,}, {summary['samples_lost']:,}"],
    ]
    print(format_table(table))


def _children_cpu_s():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main():
    parts = {"bytes": weigh, "fleet": fleet, "storm": storm}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["POLARPULSE_CONFIG"] = f"{folder}/config"
        for name in sys.argv[1:] or parts:
            parts[name](Path(folder))
            print(flush=True)


if __name__ == "__main__":
    main()
