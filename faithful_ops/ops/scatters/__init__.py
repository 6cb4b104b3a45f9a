"""Scatters, and the reductions and histograms that are made of them."""
