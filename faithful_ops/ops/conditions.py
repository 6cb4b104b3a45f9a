"""Conditions on a call that the entries of many kernels share. Each looks at the call's first tensor."""

import onnx_ir as ir

from faithful_ops.onnx.context import target_has
from faithful_ops.onnx.graph import DOUBLE, FLOAT, dtype_of, opmath
from faithful_ops.registry import Call, Condition


def _first(call: Call) -> ir.Value:
    return next(x for x in vars(call).values() if isinstance(x, ir.Value))


def is_floating(call: Call) -> bool:
    return dtype_of(_first(call)).is_floating_point()


def is_float64(call: Call) -> bool:
    return _first(call).dtype == DOUBLE


def lacks(op_type: str) -> Condition:
    """The target does not have the ONNX op that the stock translation uses, in the type that it would get."""
    return lambda call: not target_has(op_type, opmath(dtype_of(_first(call))) if is_floating(call) else FLOAT)
