"""The papers' methods and the two camera methods. Only their commands in `host.cli` import this package."""
