"""Whole models of other libraries, shrunk and with random weights, exported with and without faithful_ops."""
