from edge.links.context import LinkContext  # SHIM


def Duty(*fields):  # type: ignore[no-untyped-def]  # SHIM
    return LinkContext(*fields[:5])  # SHIM
