from hw_sim.cli.images import patterns as patterns  # noqa  # SHIM
