"""Builds the runner for a device, and gathers the files that it needs there."""
