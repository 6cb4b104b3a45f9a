"""For processes that export hundreds of small programs.

Most of a small export is torch rebuilding tables that never change. Keeping them leaves every file as it would be.
"""

import functools
import gc
import typing
from typing import Any

import torch
import torch._export.utils
from torch.onnx._internal.exporter import _registration


def _keep_torchlib_signatures() -> None:
    """Each export reads the signatures of 700 translations."""
    registry = _registration.ONNXRegistry
    build = functools.cache(registry.from_torchlib)

    def from_torchlib(cls: Any, *args: Any, **kwargs: Any) -> Any:
        stock, copy = build(*args, **kwargs), cls()
        vars(copy).update(vars(stock), functions={op: list(entries) for op, entries in stock.functions.items()})
        return copy

    registry.from_torchlib = classmethod(from_torchlib)


def _keep_composite_ops() -> None:
    """Each export lists all composite ops once for every namespace, and then registers a function for each twice."""
    utils = torch._export.utils
    utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)
    utils._is_preservable_cia_op = functools.cache(utils._is_preservable_cia_op)
    # Each registration evaluates the annotation `Callable[_P, _T]`. typing's version remembers the result.
    torch._ops.Callable = typing.Callable


@functools.cache
def make_exports_quick() -> None:
    _keep_torchlib_signatures()
    _keep_composite_ops()
    # Each full collection walks the million objects that importing torch has made.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
