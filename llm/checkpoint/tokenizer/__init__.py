"""Reads a checkpoint's tokenizer files as a fast tokenizer of `transformers`."""
