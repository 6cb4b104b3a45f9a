"""Quantised tensors, layers and tables. docs/quantized.md has the bounds."""
