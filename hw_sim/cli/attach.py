"""`hw-sim attach`."""

import csv
import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from hw_sim.cli import options


def attach(
    node: Annotated[Path, typer.Argument(metavar="NODE", help="A node folder with an [adc] table.")],
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND", help="What to run.")],
    fault: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KIND[=VALUE][@START][+DURATION]",
            help="bit-errors, miso-high, miso-low, stuck-busy, stuck-drdy, timeout, slow-sclk, slow-bus, "
            "slow-clkin, reset, stall or stuck-plate. Seconds count from the first opening of a device. "
            "May be repeated.",
        ),
    ] = None,
    truth: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the particles as CSV.")] = None,
    counters: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write what the chip and the bus did, as JSON.")
    ] = None,
    seed: options.SeedOption = 0,
    mixture: options.MixtureOption = None,
    rate: options.RateOption = None,
    evenly_spaced: options.EvenFlag = False,
    scenario: options.ScenarioOption = None,
    gpiochip: Annotated[int, typer.Option(help="The number of the header's GPIO chip.")] = 0,
    gpio_label: Annotated[
        str | None, typer.Option(help="Its label. Default: that in node.toml, else pinctrl-rp1.")
    ] = None,
    bufsiz: Annotated[int, typer.Option(help="The kernel's spidev.bufsiz, in bytes.")] = 4096,
    precomputed: Annotated[
        bool, typer.Option("--precomputed", help="For benchmarks: ready-made frames and no bus delay.")
    ] = False,
    virtual_time: Annotated[
        bool, typer.Option("--virtual-time", help="For tests: a clock that a busy machine cannot disturb.")
    ] = False,
) -> None:
    """Run a command against the node's ADC and wet end, simulated behind /dev/spidev* and /dev/gpiochip*.

    Input, output, signals and exit status are the command's own.

    \b
    Example:
      hw-sim attach node --fault miso-low@2+0.5 --truth truth.csv -- edge run node --seconds 5
    """
    from hw_sim.devices.command import hold_signals, run_command

    held = hold_signals()
    from edge.contracts.files import replacing
    from hw_sim.devices.board import Board

    with ExitStack() as stack:
        board = Board(
            node,
            faults=fault or (),
            gpiochip=gpiochip,
            gpio_label=gpio_label,
            bufsiz=bufsiz,
            precomputed=precomputed,
            virtual_time=virtual_time,
            seed=seed,
            mixture=options.parse_mixture(mixture),
            rate_per_s=rate,
            evenly_spaced=evenly_spaced,
            scenario=scenario,
        )
        stack.enter_context(board)
        # Both are opened first, so that a bad path is refused before the command runs.
        truth_file, counters_file = (
            stack.enter_context(
                (stack.enter_context(replacing(path)) if path else Path(os.devnull)).open(
                    "w", newline="", encoding="utf-8"
                )
            )
            for path in (truth, counters)
        )
        table = csv.writer(truth_file, lineterminator="\n")
        table.writerow(board.take_truth().dtype.names or ())

        def write_truth() -> None:
            table.writerows(
                [int(v) if v.dtype == bool else str(v) for v in row] for row in board.take_truth()
            )

        status = run_command(command, board.environment, held, write_truth)
        write_truth()
        print(json.dumps(board.counters(), indent=2), file=counters_file)
    raise typer.Exit(status)
