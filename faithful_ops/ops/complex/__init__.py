"""Complex tensors. Most modules here hold rules: torch code that says a complex op in real ones."""
