"""Saved reports, and the dashboard."""
