"""Changes to a block's weights that make it easier to quantize and leave its function as it is.

None adds an op. Each changes a dictionary of one block's weights in place.
"""
