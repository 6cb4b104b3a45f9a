"""From a model to a program that torch's exporter can translate: capture, guards and lowering."""
