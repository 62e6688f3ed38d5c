"""A module for each way in which a model's weights and config are stored."""
