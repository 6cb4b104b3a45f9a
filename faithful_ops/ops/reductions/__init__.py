"""Ops that combine the items along an axis."""
