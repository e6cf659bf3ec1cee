from hw_sim.cli.images import defocused as defocused  # noqa  # SHIM
