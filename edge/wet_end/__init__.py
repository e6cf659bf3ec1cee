"""The laser, pumps and wave plates."""
