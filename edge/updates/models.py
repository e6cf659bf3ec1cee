from edge.updates.version_store import installed_model_id as installed_model_id  # noqa  # SHIM
from edge.updates.version_store import model_path as model_path  # noqa  # SHIM
from edge.updates.version_store import read_installed_model as read_installed_model  # noqa  # SHIM
