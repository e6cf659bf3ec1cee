"""The node's process, and one run of it from the first sample to the last commit."""
