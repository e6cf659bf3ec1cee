"""Telling people what the store shows: alerts, silence, faults and rollbacks."""
