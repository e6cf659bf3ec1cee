from edge.updates.signing import owner_public_key as owner_public_key  # noqa  # SHIM
from edge.updates.signing import counter_now as counter_now  # noqa  # SHIM
