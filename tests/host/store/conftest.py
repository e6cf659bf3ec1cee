from tests.host.web.dashboard.conftest import cache, node, recorded

__all__ = ["cache", "node", "recorded"]
