"""Reaches a device over adb or ssh, and runs the runner there."""
