"""100 changes of model over ssh while the node polls a simulated ADC, which does not wait for it.

A busy machine also costs samples between the ADC and the ring. A swap could cost them only by letting the
ring fill, so the table gives the longest backlog beside the losses, with and without swaps.
"""

import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from edge.console import format_table
from edge.contracts.bundle import pack_bundle, unpack_bundle
from edge.records.reader import Records
from edge.updates.install import install_model
from host.deploy.ssh import SshAddress, SshSession
from host.training.models import load_model
from hw_sim.devices.board import Board
from tests.edge.attached import favour_polling, wait_until, wired_node
from tests.edge.updates.harness import configure
from tests.support.commands import command
from tests.support.sshd import running_sshd

SWAPS = 100


def renamed(bundle, name):
    return unpack_bundle(pack_bundle(bundle.manifest.model_copy(update={"name": name}), bundle.members), name)


def measure(node, running, step):
    backlogs, times = [], []

    def totals():
        with Records(node) as records:
            status = records.totals()
        backlogs.append(status["health"].get("backlog_s", 0))
        return status

    def wait_for(condition):
        wait_until(lambda: time.sleep(0.03) or condition(totals()), running)

    wait_for(lambda status: status["particles"])
    before = totals()
    backlogs.clear()
    for number in range(SWAPS):
        started = time.monotonic()
        wait_for(step(number))
        times.append(time.monotonic() - started)
    after = totals()
    read, lost = (after[key] - before[key] for key in ("samples_read", "samples_lost"))
    return [f"{read:,}", f"{lost:,}", f"{max(backlogs):.3f}", f"{statistics.median(times):.2f}"]


def main():
    shipped = load_model("seawater")
    with tempfile.TemporaryDirectory() as scratch, running_sshd(Path(scratch)) as sshd:
        os.environ.update(sshd.environment)
        node = wired_node(Path(scratch), "ads131m04")
        favour_polling(node)
        configure(node, {"storage.commit_interval_s": "0.05"})
        install_model(node, shipped)
        with (
            Board(node, rate_per_s=100) as board,
            subprocess.Popen(command("edge", "run", node), env=board.environment) as running,
            SshSession(SshAddress.parse(sshd.address(node))) as session,
        ):

            def idle(_):
                until = time.monotonic() + 0.25
                return lambda _: time.monotonic() > until

            def swap(number):
                model_id = session.update("model", renamed(shipped, str(number)).packed).standing.id
                return lambda status: status["health"]["model_in_use"] == model_id

            try:
                rows = [[step.__name__, *measure(node, running, step)] for step in (idle, swap)]
            finally:
                running.terminate()
    print(format_table([["", "samples read", "lost", "longest backlog, s", "median step, s"], *rows]))


if __name__ == "__main__":
    main()
