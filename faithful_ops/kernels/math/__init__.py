"""Stable formulas, where the stock translation is a naive one or has no float64 kernel to run on."""
