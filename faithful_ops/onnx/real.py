"""A floating tensor with Python's operators, so that a formula reads as one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.graph import DOUBLE, FLOAT, HALF_TYPES, cast, const, dtype_of, eager_type, op, opmath

Term: TypeAlias = "Real | float"


@dataclass(frozen=True)
class Real:
    """A float32 or float64 value of the graph. A Python number beside it takes its type."""

    value: ir.Value
    dtype: ir.DataType

    @classmethod
    def of(cls, x: ir.Value | float, dtype: ir.DataType) -> "Real":
        return cls(cast(x.meta.get("exact", x), dtype) if isinstance(x, ir.Value) else const(x, dtype), dtype)

    @property
    def limits(self) -> np.finfo:
        return np.finfo(self.dtype.numpy())

    def term(self, other: Term) -> ir.Value:
        return other.value if isinstance(other, Real) else const(other, self.dtype)

    def apply(self, op_type: str, *others: Term) -> "Real":
        return Real(getattr(op, op_type)(self.value, *map(self.term, others)), self.dtype)

    def to(self, dtype: ir.DataType) -> "Real":
        return self if dtype == self.dtype else Real(op.Cast(self.value, to=dtype), dtype)

    def unless(self, condition: ir.Value, other: Term) -> "Real":
        """`other` where the condition holds. A -0 is kept only in self: see Fault.WHERE_DROPS_ZERO_SIGN."""
        return Real(op.Where(condition, self.term(other), self.value), self.dtype)

    def polynomial(self, coefficients: Sequence[float]) -> "Real":
        """By Horner's rule. The constant term comes first."""
        total = self * coefficients[-1]
        for coefficient in coefficients[-2:0:-1]:
            total = (total + coefficient) * self
        return total + coefficients[0]

    def equals(self, other: Term) -> ir.Value:
        return op.Equal(self.value, self.term(other))

    def __lt__(self, other: Term) -> ir.Value:
        return op.Less(self.value, self.term(other))

    def __gt__(self, other: Term) -> ir.Value:
        return op.Greater(self.value, self.term(other))

    def __neg__(self) -> "Real":
        return self.apply("Neg")

    def __abs__(self) -> "Real":
        return self.apply("Abs")

    def __add__(self, other: Term) -> "Real":
        return self.apply("Add", other)

    def __sub__(self, other: Term) -> "Real":
        return self.apply("Sub", other)

    def __mul__(self, other: Term) -> "Real":
        return self.apply("Mul", other)

    def __truediv__(self, other: Term) -> "Real":
        return self.apply("Div", other)

    def __rsub__(self, other: float) -> "Real":
        return Real.of(other, self.dtype) - self

    def __rtruediv__(self, other: float) -> "Real":
        return Real.of(other, self.dtype) / self

    __radd__ = __add__
    __rmul__ = __mul__


def evaluate(
    formula: Callable[..., Real],
    *operands: ir.Value | float,
    in_float64: bool = False,
) -> ir.Value:
    """A kernel's result by a formula, computed in the type that eager computes in, or in float64 and then rounded."""
    types = [dtype_of(x) for x in operands if isinstance(x, ir.Value)]
    result = eager_type() or next((dtype for dtype in types if dtype.is_floating_point()), FLOAT)
    given = [Real.of(x, opmath(result)) for x in operands]
    value = formula(*(x.to(DOUBLE) if in_float64 else x for x in given)).to(opmath(result))
    # With float32 in place of half inputs, the caller rounds.
    return value.to(result).value if result in HALF_TYPES and result in types else value.value
