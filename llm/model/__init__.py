"""The static decoder block, and the traced graph that everything else reads."""
