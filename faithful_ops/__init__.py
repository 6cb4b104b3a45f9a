"""Numerically faithful ONNX functions for PyTorch's dynamo exporter."""

from typing import TYPE_CHECKING

from faithful_ops._version import __version__
from faithful_ops.exporter import dynamo_export, export, register, translation_table, unregister

if TYPE_CHECKING:
    from faithful_ops.kernels.catalogue import catalogue as kernels
else:
    from faithful_ops import kernels  # the package itself is callable

__all__ = [
    "__version__",
    "dynamo_export",
    "export",
    "kernels",
    "register",
    "translation_table",
    "unregister",
]
