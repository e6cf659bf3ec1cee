"""Classifying two-dimensional angular scattering patterns."""
