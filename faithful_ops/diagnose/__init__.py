"""Checking an export: the only code that imports onnxruntime."""
