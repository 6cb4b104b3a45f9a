"""Decompositions: an ATen op becomes other ATen ops, written in torch."""
