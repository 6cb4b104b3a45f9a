"""Time every entry of the catalogue against the stock export, at a small and a large size."""
