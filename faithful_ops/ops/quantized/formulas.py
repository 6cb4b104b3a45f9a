"""The quantised ops that are written as other torch ops."""

from collections.abc import Callable
from typing import Any

from faithful_ops.onnx.context import context
from faithful_ops.ops.entries import NO_EXPORT, overloads
from faithful_ops.registry import Function, decomposition

_FORMULAS: dict[str, Callable[..., Any]] = {}


def quantized_formula(*args: Any, **kwargs: Any) -> Any:
    return _FORMULAS[context().op.name()](*args, **kwargs)


def formula(ops: str, fixes: str = NO_EXPORT, bound: str = "that of its ops") -> Callable[[Function], Function]:
    """Enter a decomposition of the family. It gets half tensors as they are."""

    def enter(function: Function) -> Function:
        _FORMULAS.update(dict.fromkeys(overloads(ops), function))
        decomposition(*overloads(ops), family="quantized", fixes=fixes, bound=bound, takes_half=True)(quantized_formula)
        return function

    return enter
