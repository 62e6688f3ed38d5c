"""Judges the figures, finds the tensor at fault, and names the setting to change."""
