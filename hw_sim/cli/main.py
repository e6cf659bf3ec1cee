"""The entry point of `hw-sim`."""

from edge.console import new_app, run_app
from hw_sim.cli.attach import attach
from hw_sim.cli.images import defocused, patterns
from hw_sim.cli.modem import modem
from hw_sim.cli.record import record
from hw_sim.cli.stream import stream

app = new_app("Simulate the instrument, with ground truth.")
app.command()(record)
app.command()(stream)
app.command()(attach)
app.command()(modem)
app.command()(patterns)
app.command()(defocused)


def main() -> None:
    run_app(app, extra="sim")
