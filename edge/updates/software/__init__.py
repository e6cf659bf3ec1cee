"""Upgrades of the node's own software. All but `supervisor` is in the launcher: standard library only."""
