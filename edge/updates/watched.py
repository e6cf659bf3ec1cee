# mypy: implicit-reexport
from edge.updates.validation import describe_missing as describe_lack  # noqa  # SHIM
from edge.updates.validation import missing_classes as lacking_classes  # noqa  # SHIM
