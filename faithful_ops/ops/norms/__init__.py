"""Normalisation layers and softmax."""
