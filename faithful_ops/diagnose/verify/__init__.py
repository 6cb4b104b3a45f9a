"""`verify`: how close an exported file is to PyTorch."""
