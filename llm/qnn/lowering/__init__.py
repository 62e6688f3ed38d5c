"""Turns a traced graph into QNN's ops."""
