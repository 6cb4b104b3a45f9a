"""`cdist` and `pdist`."""
