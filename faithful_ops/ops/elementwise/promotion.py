"""Eager's type promotion, and the precision that each operand keeps."""

import math
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx_ir as ir
import torch

from faithful_ops.onnx.context import RefusedError, context
from faithful_ops.onnx.graph import (
    DOUBLE,
    FLOAT,
    HALF_TYPES,
    TORCH_TYPES,
    cast,
    const,
    dtype_of,
    eager_type,
    has_float64,
    narrow_to,
    op,
    opmath,
    rank_of,
    typed,
)
from faithful_ops.onnx.terms import Term, as_term

Operand: TypeAlias = ir.Value | bool | int | float


def promoted_type(a: Operand, b: Operand, to_float: bool) -> ir.DataType:
    x, y = (
        torch.empty([1] * min(rank_of(v), 1), dtype=TORCH_TYPES[dtype_of(v)]) if isinstance(v, ir.Value) else v
        for v in (a, b)
    )
    result = torch.result_type(x, y)
    if to_float and not result.is_floating_point:
        result = torch.get_default_dtype()
    return next(onnx_type for onnx_type, torch_type in TORCH_TYPES.items() if torch_type == result)


def is_scalar(x: Operand) -> bool:
    return not isinstance(x, ir.Value) or (x.shape is not None and len(x.shape) == 0)


def follows_gpu_eager() -> bool:
    """Whether to do as PyTorch's GPU kernels do, where they differ from its CPU kernels."""
    return context().reference == "opmath" and context().target.eager_on_gpu


def is_number(x: Operand, value: float) -> bool:
    return not isinstance(x, ir.Value) and x == value


@dataclass(frozen=True)
class Arithmetic:
    """The types of one op: it computes in `wide` and rounds to `result`."""

    result: ir.DataType
    promoted_already: bool
    """The exporter's type promotion has turned Python scalars into tensors of the result's type."""

    @classmethod
    def of(cls, a: Operand, b: Operand, to_float: bool = False) -> "Arithmetic":
        result_type = eager_type()
        return cls(result_type or promoted_type(a, b, to_float), result_type is None)

    @property
    def wide(self) -> ir.DataType:
        return opmath(self.result)

    @property
    def is_half(self) -> bool:
        return self.result in HALF_TYPES

    def operand(self, x: Operand, keep_scalar: bool = False) -> ir.Value:
        """x in the wide type. It passes through the result's type, unless it is a scalar that eager keeps."""
        keep = keep_scalar and is_scalar(x)
        if isinstance(x, ir.Value):
            x = x.meta.get("scalar", x) if self.promoted_already else x
        if isinstance(x, ir.Value):
            x = x.meta.get("exact", x)
        if not isinstance(x, ir.Value):
            return const(self.number(x, keep), self.wide)
        if x.dtype == self.result or keep or not self.is_half:
            return cast(x, self.wide)
        return self.rounded(cast(x, self.wide))

    def number(self, x: float, keep: bool) -> np.ndarray:
        if isinstance(x, complex):
            raise RefusedError(f"the scalar {x} is complex", 'turn on the "complex" family')
        with np.errstate(over="ignore"):
            wide = np.asarray(x).astype(self.wide.numpy())
            return wide if keep else wide.astype(self.result.numpy())

    def rounded(self, x: ir.Value) -> ir.Value:
        """A wide value, rounded to the result's type and wide again."""
        return op.Cast(op.Cast(x, to=self.result), to=self.wide) if self.is_half else x

    def finish(self, x: ir.Value) -> ir.Value:
        return narrow_to(x, self.result)

    def multiply_add(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        """a * b + c. PyTorch fuses the two, which shows in a half result: float64 holds the exact product."""
        if not self.is_half:
            return op.Add(c, op.Mul(a, b))
        if not has_float64():
            return _fused_in_float32(*(as_term(x, FLOAT) for x in (a, b, c))).value
        a, b, c = (op.Cast(x, to=DOUBLE) for x in (a, b, c))
        return op.Cast(op.Add(c, op.Mul(a, b)), to=FLOAT)


def _fused_in_float32(a: Term, b: Term, c: Term) -> Term:
    """a * b + c, with what the product and the sum each lost added back (Dekker's product and Knuth's sum)."""
    a_high, b_high, product = a.leading(12), b.leading(12), a * b
    a_low, b_low, total = a - a_high, b - b_high, product + c
    taken = total - product
    lost = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    lost += (product - (total - taken)) + (c - taken)
    return total.unless(lost.is_regular(), total + lost)


def product_is_exact(factor: Operand) -> bool:
    """Whether its product with any half value fits float32's 24 bits."""
    return not isinstance(factor, ir.Value) and (math.frexp(factor)[0] * 2**13).is_integer()


def as_double(x: Operand) -> ir.Value:
    return Term.of(x, DOUBLE).value


def as_symbolic_float(exact: ir.Value) -> ir.Value:
    """The exporter records every symbolic float as float32. Kernels that take a scalar look for its float64 twin."""
    result = cast(typed(exact, DOUBLE, []), FLOAT)
    result.meta["exact"] = exact
    return result


def is_float(x: Operand) -> bool:
    return x.dtype == FLOAT if isinstance(x, ir.Value) else isinstance(x, float)
