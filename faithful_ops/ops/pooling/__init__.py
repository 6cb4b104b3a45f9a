"""Average, max, adaptive and fractional pooling."""
