"""Quantised tensors, layers and tables."""
