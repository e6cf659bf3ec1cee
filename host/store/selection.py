from host.store.filters import ALL_TIME as ALL_TIME  # noqa  # SHIM
