import pytest

from tests.edge.updates.harness import LiveNode


@pytest.fixture
def start():
    """Starts a node's daemon, after stopping the one before it."""
    started = []

    def start(folder):
        if started:
            started.pop().stop()
        started.append(LiveNode(folder))
        return started[0]

    yield start
    if started:
        started.pop().stop()
