"""Evenly spaced values."""
