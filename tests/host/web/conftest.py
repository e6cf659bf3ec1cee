from tests.host.export.conftest import bare, buoy, own_buoy

__all__ = ["bare", "buoy", "own_buoy"]
