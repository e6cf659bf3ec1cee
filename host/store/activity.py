from host.store.folders import Route as Route  # noqa  # SHIM
from host.store.folders import last_listened as last_listened  # noqa  # SHIM
from host.store.folders import mark_listening as mark_listening  # noqa  # SHIM
