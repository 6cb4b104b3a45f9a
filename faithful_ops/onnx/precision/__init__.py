"""Passes that choose the type in which each node computes."""
