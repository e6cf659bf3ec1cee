from tests.edge.updates.harness import configure as configure  # noqa  # SHIM
