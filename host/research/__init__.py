"""The papers' own methods and the two camera methods. Nothing else depends on them."""
