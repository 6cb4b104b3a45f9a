"""Everything that we export in our own way, by topic."""
