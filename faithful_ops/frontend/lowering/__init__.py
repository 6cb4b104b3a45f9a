"""What changes in the traced graph before its nodes are translated to ONNX."""
