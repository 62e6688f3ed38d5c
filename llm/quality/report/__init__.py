"""Shows an evaluation, in a terminal or as a page."""
