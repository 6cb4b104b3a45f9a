"""Broadcasting, cutting, repeating and padding."""
