"""The node: acquires samples, finds and classifies pulses, and records them."""

__version__ = "0.2.0"
