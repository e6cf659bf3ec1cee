"""`hw-sim modem`."""

import contextlib
import signal
import time
from pathlib import Path
from typing import Annotated

import typer

from edge.console import note
from edge.contracts.files import write_atomically
from hw_sim.cli import options


def modem(
    port: Annotated[Path, typer.Argument(metavar="PORT", help="The serial port to make, as a link.")],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Where the gateway puts each message's .sbd file.")
    ],
    fail: Annotated[
        list[str] | None,
        typer.Option(metavar="FAILURE", help="Fail the next attempt so, as by no-service; may be repeated."),
    ] = None,
    failure_rate: Annotated[float, typer.Option(min=0, max=1, help="The share of sessions that fail.")] = 0,
    session_s: Annotated[float, typer.Option(min=0, max=120, help="How long a session takes.")] = 0,
    seed: options.SeedOption = 0,
) -> None:
    """Simulate a RockBLOCK Iridium modem and its gateway, until stopped.

    \b
    Example:
      hw-sim modem /tmp/rockblock --out inbox --failure-rate 0.3
      edge link buoy --to iridium:///tmp/rockblock
    """
    from hw_sim.devices.modem import IMEI, Modem

    out.mkdir(parents=True, exist_ok=True)
    # A real modem's numbers go on across its restarts.
    numbers = (path.stem.rpartition("_")[2] for path in out.glob(f"{IMEI}_*.sbd"))
    earlier = max((int(number) + 1 for number in numbers if number.isdecimal()), default=0)

    def deliver(sequence: int, payload: bytes) -> None:
        write_atomically(path := out / f"{IMEI}_{earlier + sequence:06}.sbd", payload)
        note(f"{path}: {len(payload)} bytes")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        Modem(
            fail or (),
            failure_rate=failure_rate,
            seed=seed,
            session_s=session_s,
            port=port,
            on_delivery=deliver,
        ),
    ):
        note(f"The modem is at iridium://{port.absolute()}")
        while True:
            time.sleep(1)
