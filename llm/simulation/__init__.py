"""The quantized model on the host: layer by layer, resident in memory, or behind the runner."""
