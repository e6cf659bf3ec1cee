"""The published methods for polarised pulses, and their comparison with our model on one split."""
