from edge.updates.validation import require_flow_for_alerts as require_flow_for_alerts  # noqa  # SHIM
