"""Tries the lifted kernels in a copy of onnxscript's repository."""
