"""Python's arithmetic on symbolic sizes.

The exporter records a symbolic float as float32, where Python has a float64. So each such value
carries its float64 twin in `meta["exact"]`, and the kernels that take scalars read that.
"""

from collections.abc import Callable

import onnx_ir as ir
import torch

from faithful_ops.onnx.context import context, target_suffers
from faithful_ops.onnx.graph import BOOL, INT64, as_value, const, op
from faithful_ops.onnx.sizes import END
from faithful_ops.onnx.target import Fault
from faithful_ops.ops.elementwise.promotion import Operand, as_double, as_symbolic_float, is_float, is_number
from faithful_ops.ops.entries import shorthand
from faithful_ops.registry import Call, kernel

_FIXES = "arithmetic on symbolic sizes is done in float32, and `//` rounds toward zero"
_on_sizes = shorthand(kernel, family="arithmetic", fixes=_FIXES, bound="Python's own result", takes_half=True)


def _symbolic_float(formula: Callable[..., ir.Value], *operands: Operand) -> ir.Value:
    return as_symbolic_float(formula(*map(as_double, operands)))


def _has_a_float(call: Call) -> bool:
    return any(map(is_float, vars(call).values()))


@_on_sizes("torch::sym_float")
def sym_float(self: Operand) -> ir.Value:
    return _symbolic_float(op.Identity, self)


@_on_sizes("torch::_sym_sqrt")
def sym_sqrt(self: Operand) -> ir.Value:
    return _symbolic_float(op.Sqrt, self)


@_on_sizes("_operator::truediv")
def operator_truediv(self: Operand, other: Operand) -> ir.Value:
    if is_number(self, 1) and target_suffers(Fault.FUSES_RECIPROCAL):
        return _symbolic_float(op.Reciprocal, other)
    return _symbolic_float(op.Div, self, other)


@_on_sizes("_operator::add", when=_has_a_float)
def operator_add(self: Operand, other: Operand) -> ir.Value:
    return _symbolic_float(op.Add, self, other)


@_on_sizes("_operator::sub", when=_has_a_float)
def operator_sub(self: Operand, other: Operand) -> ir.Value:
    return _symbolic_float(op.Sub, self, other)


@_on_sizes("_operator::mul", when=_has_a_float)
def operator_mul(self: Operand, other: Operand) -> ir.Value:
    return _symbolic_float(op.Mul, self, other)


@_on_sizes("_operator::pow", when=_has_a_float)
def operator_pow(self: Operand, other: Operand) -> ir.Value:
    return _symbolic_float(op.Pow, self, other)


@_on_sizes("_operator::neg", when=_has_a_float)
def operator_neg(self: Operand) -> ir.Value:
    return _symbolic_float(op.Neg, self)


@_on_sizes("_operator::floordiv")
def operator_floordiv(self: Operand, other: Operand) -> ir.Value:
    if is_float(self) or is_float(other):
        return _symbolic_float(lambda a, b: op.Floor(op.Div(a, b)), self, other)
    a, b = as_value(self), as_value(other)
    return op.Div(op.Sub(a, op.Mod(a, b)), b)


@_on_sizes("_operator::lt _operator::le _operator::gt _operator::ge _operator::eq _operator::ne", when=_has_a_float)
def operator_compare(self: Operand, other: Operand) -> ir.Value:
    name = context().op.__name__
    relation = {"lt": op.Less, "le": op.LessOrEqual, "gt": op.Greater, "ge": op.GreaterOrEqual}.get(name, op.Equal)
    result = relation(as_double(self), as_double(other))
    return op.Not(result) if name == "ne" else result


@kernel(
    "_operator::le",
    family="arguments",
    fixes="tracing bounds a size that depends on data by a number past int64, which does not export",
    bound="exact",
    when=lambda call: not is_float(call.self) and isinstance(call.other, int) and call.other > END,
)
def below_any_bound(self: ir.Value, other: int) -> ir.Value:
    return const(True, BOOL)


@_on_sizes("torch::sym_max torch::sym_min")
def sym_extreme(self: Operand, other: Operand) -> ir.Value:
    pick = op.Max if context().op is torch.sym_max else op.Min
    if is_float(self) or is_float(other):
        return _symbolic_float(pick, self, other)
    return pick(as_value(self), as_value(other))


@_on_sizes("math::floor")
def python_math_floor(self: Operand) -> ir.Value:
    return op.Cast(op.Floor(as_double(self)), to=INT64)


@_on_sizes("math::ceil")
def python_math_ceil(self: Operand) -> ir.Value:
    return op.Cast(op.Ceil(as_double(self)), to=INT64)


@_on_sizes("math::trunc")
def python_math_trunc(self: Operand) -> ir.Value:
    return op.Cast(as_double(self), to=INT64)
