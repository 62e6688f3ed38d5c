"""The stages of an export, each named as its progress bar. `order.py` runs them."""
