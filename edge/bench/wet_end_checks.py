from edge.bench.checks import check_dark as check_dark  # SHIM
