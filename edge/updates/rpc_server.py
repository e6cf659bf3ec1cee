from edge.updates.rpc import serve_requests as serve_requests  # noqa  # SHIM
