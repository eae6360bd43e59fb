"""The cost of a collective on any mesh group, and of a whole training step."""
