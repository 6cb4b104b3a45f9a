"""Kernels: an ATen op becomes ONNX nodes, written with onnxscript. A file's place is its topic."""
