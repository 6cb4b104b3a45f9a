"""embedding_bag. The method is in docs/algorithms.md."""
