"""Waiting for another process or thread, however slow the machine is."""

import time


def wait_for(condition, patience_s=120):
    """Returns the first true value."""
    deadline = time.monotonic() + patience_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value
