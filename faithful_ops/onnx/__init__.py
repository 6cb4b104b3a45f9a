"""Building, reading and editing ONNX graphs."""
