"""Small random programs, exported, run in ONNX Runtime and judged against eager. See docs/accuracy.md."""
