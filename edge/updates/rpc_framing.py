from edge.updates.rpc import send as send  # noqa  # SHIM
from edge.updates.rpc import receive as receive  # noqa  # SHIM
from edge.updates.rpc import GREETING as GREETING  # noqa  # SHIM
