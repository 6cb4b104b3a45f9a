"""Ops that pick, order or move items."""
