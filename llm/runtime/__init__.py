"""The runner's native library and command, as Python reaches them."""
