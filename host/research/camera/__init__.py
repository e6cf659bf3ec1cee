"""What the two camera methods share."""
