from edge.bench.scope import Screen as Screen  # SHIM
