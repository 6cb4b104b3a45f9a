"""`interpolate` and `grid_sample`."""
