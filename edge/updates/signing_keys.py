from edge.updates.signing import config_folder as config_folder  # noqa  # SHIM
from edge.updates.signing import owner_private_key as owner_private_key  # noqa  # SHIM
from edge.updates.signing import owner_public_key as owner_public_key  # noqa  # SHIM
from edge.updates.signing import parse_public_key as parse_public_key  # noqa  # SHIM
