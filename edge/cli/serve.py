"""`edge serve`, which the host runs through ssh."""

import signal
import sys

# A host that has vanished, or a network that hangs in its self-test, ends the process after this long.
PATIENCE_S = 600


def serve() -> None:
    """Answer the host's requests on standard input and output. `host` runs this for an ssh:// address.

    Example: host deploy-model algae.pulsemodel --to ssh://pi@buoy
    """
    import os

    # Sampling comes first.
    os.nice(10)
    from edge.updates.rpc_server import serve_requests

    def wait_anew(_: float) -> None:
        signal.alarm(PATIENCE_S)

    wait_anew(0)
    serve_requests(sys.stdin.buffer, sys.stdout.buffer, wait_anew)
