from edge.contracts.links import IridiumSettings as IridiumSettings  # noqa  # SHIM
