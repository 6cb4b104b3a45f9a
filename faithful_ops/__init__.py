"""Numerically faithful ONNX functions for PyTorch's dynamo exporter."""

from typing import TYPE_CHECKING

from faithful_ops._version import __version__
from faithful_ops.exporter import dynamo_export, export, register, translation_table, unregister

if TYPE_CHECKING:
    from faithful_ops.diagnose.checking import check
    from faithful_ops.diagnose.verification import verify
    from faithful_ops.kernels.catalogue import catalogue as kernels
else:
    from faithful_ops import kernels  # the package itself is callable

    def __getattr__(name: str) -> object:
        """`check` and `verify` need ONNX Runtime, and exporting does not."""
        if name == "check":
            from faithful_ops.diagnose.checking import check

            return check
        if name == "verify":
            from faithful_ops.diagnose.verification import verify

            return verify
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "__version__",
    "check",
    "dynamo_export",
    "export",
    "kernels",
    "register",
    "translation_table",
    "unregister",
    "verify",
]
