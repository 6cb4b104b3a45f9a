"""Registration and export: the only code that touches the private names of torch's exporter."""

from faithful_ops.exporter.api import dynamo_export, export, register, translation_table, unregister

__all__ = ["dynamo_export", "export", "register", "translation_table", "unregister"]
