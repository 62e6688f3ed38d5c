"""Schemes, transforms, rounding, ranges and the simulation of a quantized block."""
