"""embedding_bag. The method is in docs/embedding-bag.md."""
