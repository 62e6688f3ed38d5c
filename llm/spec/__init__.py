"""Plain data that describes a build: the model's shape, its layers, its formats and its SoC."""
