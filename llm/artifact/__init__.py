"""What a .pte holds, and how it is written and read."""
