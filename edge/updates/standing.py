# mypy: implicit-reexport
from edge.updates.probation import UpdateStatus as Standing  # noqa  # SHIM
from edge.updates.probation import read_update_status as read_standing  # noqa  # SHIM
from edge.updates.install import InstallResult as Outcome  # noqa  # SHIM
