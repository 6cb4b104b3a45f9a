"""Numerically faithful ONNX functions for PyTorch's dynamo exporter."""

import importlib
from typing import TYPE_CHECKING

from faithful_ops._version import __version__
from faithful_ops.api import dynamo_export, export, finish, kernels, lower, register, translation_table, unregister

if TYPE_CHECKING:
    from faithful_ops.diagnose.check.checking import check
    from faithful_ops.diagnose.sensitive import sensitive_nodes
    from faithful_ops.diagnose.state import initial_state
    from faithful_ops.diagnose.verify.verification import verify
else:
    # Exporting needs none of these, and two of them need ONNX Runtime, so they are imported on first use.
    _LATE = {
        "check": "diagnose.check.checking",
        "initial_state": "diagnose.state",
        "sensitive_nodes": "diagnose.sensitive",
        "verify": "diagnose.verify.verification",
    }

    def __getattr__(name: str) -> object:
        if name not in _LATE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LATE[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "__version__",
    "check",
    "dynamo_export",
    "export",
    "finish",
    "initial_state",
    "kernels",
    "lower",
    "register",
    "sensitive_nodes",
    "translation_table",
    "unregister",
    "verify",
]
