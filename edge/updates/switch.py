# mypy: implicit-reexport
from edge.updates.configuration_store import recover_switch as settle  # noqa  # SHIM
