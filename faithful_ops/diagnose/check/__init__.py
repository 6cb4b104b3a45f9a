"""`check`: what would block an export."""
