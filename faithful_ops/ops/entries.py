"""Shorthands that the entries of many topics share. Each condition looks at the call's first tensor."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from faithful_ops.onnx.context import target_has, target_is_slow_at
from faithful_ops.onnx.graph import DOUBLE, FLOAT, dtype_of, opmath
from faithful_ops.onnx.rare_cases import may_be_many
from faithful_ops.registry import Call, Condition, Function, decomposition, kernel

NO_EXPORT = "it does not export"
SUMS = "exact, or that of the sum"


def _first(call: Call) -> ir.Value:
    return next(x for x in vars(call).values() if isinstance(x, ir.Value))


def is_floating(call: Call) -> bool:
    return dtype_of(_first(call)).is_floating_point()


def is_float64(call: Call) -> bool:
    return _first(call).dtype == DOUBLE


def lacks(op_type: str) -> Condition:
    """The target does not have the ONNX op that the stock translation uses, in the type that it would get."""
    return lambda call: not target_has(op_type, opmath(dtype_of(_first(call))) if is_floating(call) else FLOAT)


def gains_without(op_type: str) -> Condition:
    """The target is slow at the ONNX op that the stock translation uses, and there may be items enough to matter."""
    return lambda call: may_be_many(_first(call)) and target_is_slow_at(op_type)


def overloads(ops: str) -> list[str]:
    """The names in `ops`. Those that have no namespace are ATen's."""
    return [name if "::" in name else f"aten::{name}" for name in ops.split()]


def shorthand(enter: Callable[..., Any], **shared: Any) -> Callable[..., Callable[[Function], Function]]:
    """`kernel` or `decomposition`, with the traits that several entries share. It takes its ops as `overloads` does."""
    return lambda ops, **traits: enter(*overloads(ops), **(shared | traits))


missing = shorthand(decomposition, family="missing", fixes=NO_EXPORT)
missing_kernel = shorthand(kernel, family="missing", fixes=NO_EXPORT)
math_kernel = shorthand(kernel, family="math")
math_decomposition = shorthand(decomposition, family="math")
arguments_kernel = shorthand(kernel, family="arguments")
arguments_decomposition = shorthand(decomposition, family="arguments")


def real_or_complex(
    ops: str, bound: str, fixes: str = NO_EXPORT, when_real: Condition | None = None
) -> Callable[[Function], Function]:
    """One function for both kinds of tensor. Each kind has its own family, so either can be switched off alone."""
    for_real = missing(ops, bound=bound, fixes=fixes, when=when_real, takes_half=True)
    for_complex = decomposition(
        *overloads(ops), family="complex", fixes=NO_EXPORT, bound=bound, inputs=("complex",), takes_half=True
    )
    return lambda function: for_real(for_complex(function))
