"""`register` and `export`: how our kernels, decompositions and passes get into torch's exporter."""

from faithful_ops.catalogue import import_all

for _package in ("ops", "decompositions", "exporter.tracing"):
    import_all(f"faithful_ops.{_package}")
