from host.cli.options import RecordingArgument as RecordingArgument  # noqa  # SHIM
from host.cli.options import TableOption as TableOption  # noqa  # SHIM
