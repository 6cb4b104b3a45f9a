"""Elementwise functions over their whole domain, measured in units in the last place (ULP). See docs/accuracy.md."""
