"""A live page of a fleet or a node."""
