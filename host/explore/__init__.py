"""Looking at the sample that a node kept: its populations, gates around them, and classes to train on."""
