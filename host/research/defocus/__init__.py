"""Finding defocused particles and their depth."""
