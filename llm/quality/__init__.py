"""How far a quantized model is from the float one, and why: see docs/evaluation.md."""
