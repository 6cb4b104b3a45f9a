"""Ops that compute each result from the inputs at the same position."""
