"""Arithmetic with alpha and Python scalars. The rules are in docs/numerics.md."""
