"""Tracing each path through the model's Python code, and merging the paths into one graph with Ifs."""
