"""Whole-graph work on onnx_ir models. table.py lists the passes, in the order in which they run."""
