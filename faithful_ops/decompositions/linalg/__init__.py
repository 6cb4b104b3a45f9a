"""Matrix functions that come down to others."""
