"""Runs the float model, the simulation and HTP on the same input, and compares them."""
