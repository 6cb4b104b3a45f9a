"""A tensor of the graph with Python's operators, so that a formula reads as one, in a kernel or in a pass."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.editing import Inserter
from faithful_ops.onnx.graph import (
    DOUBLE,
    FLOAT,
    HALF_TYPES,
    cast,
    const,
    dtype_of,
    eager_type,
    emit,
    node_of,
    opmath,
    typed,
)
from faithful_ops.onnx.type_inference import give_types

TermLike: TypeAlias = "Term | float"
_Self = TypeVar("_Self", bound="Comparisons")


class Comparisons:
    """The operators that give booleans, for any class that can `apply` an ONNX op to itself and other operands."""

    apply: Callable[..., Any]

    def equals(self: _Self, other: Any) -> _Self:
        return self.apply("Equal", other)

    def __lt__(self: _Self, other: Any) -> _Self:
        return self.apply("Less", other)

    def __gt__(self: _Self, other: Any) -> _Self:
        return self.apply("Greater", other)

    def __invert__(self: _Self) -> _Self:
        return self.apply("Not")

    def __and__(self: _Self, other: _Self) -> _Self:
        return self.apply("And", other)

    def __or__(self: _Self, other: _Self) -> _Self:
        return self.apply("Or", other)


@dataclass(frozen=True)
class Term(Comparisons):
    """A value whose element type is known. A Python number beside it takes that type."""

    value: ir.Value
    add: Any = emit
    """Makes the nodes of what is computed from it: the current builder, or the `Inserter` that a pass gives."""

    @classmethod
    def of(cls, x: ir.Value | float, dtype: ir.DataType) -> "Term":
        """x, converted to this type."""
        return cls(cast(x.meta.get("exact", x), dtype) if isinstance(x, ir.Value) else const(x, dtype))

    @property
    def dtype(self) -> ir.DataType:
        return dtype_of(self.value)

    @property
    def limits(self) -> np.finfo:
        return np.finfo(self.dtype.numpy())

    def like(self, other: "TermLike | Sequence[float]") -> "Term":
        return other if isinstance(other, Term) else Term(const(other, self.dtype, self.add), self.add)

    def along(self, op_type: str, *indices: Any, **attributes: Any) -> "Term":
        """Apply an op whose other inputs are axes or indices."""
        value = self.add(op_type, self.value, *indices, **attributes)
        give_types(node_of(value))
        return Term(value, self.add)

    def apply(self, op_type: str, *others: TermLike, **attributes: Any) -> "Term":
        return self.along(op_type, *(self.like(x).value for x in others), **attributes)

    def to(self, dtype: ir.DataType) -> "Term":
        return self if dtype == self.dtype else self.apply("Cast", to=dtype)

    def unless(self, condition: "Term | ir.Value", other: TermLike) -> "Term":
        """`other` where the condition holds. A -0 is kept only in self: see Fault.WHERE_DROPS_ZERO_SIGN."""
        test = condition if isinstance(condition, Term) else Term(condition, self.add)
        return test.apply("Where", self.like(other), self)

    def polynomial(self, coefficients: Sequence[float]) -> "Term":
        """By Horner's rule. The constant term comes first."""
        total = self * coefficients[-1]
        for coefficient in coefficients[-2:0:-1]:
            total = (total + coefficient) * self
        return total + coefficients[0]

    def leading(self, bits: int, may_fuse: bool = True) -> "Term":
        """A float32 under 2^(103 + bits), rounded to so many significant bits, ties to even: Veltkamp's split.

        If the runtime `may_fuse` a product with the sum after it, the product must be exact, which takes one more node.
        """
        factor = 2.0 ** (24 - bits)
        spread = self * factor + self if may_fuse else self * (factor + 1)
        return spread - (spread - self)

    def largest(self, at_least: float) -> "Term":
        """A scalar: the largest of all items. There may be none, which not every runtime's ReduceMax takes."""
        return self.along("Reshape", [-1]).apply("Concat", self.like([at_least]), axis=0).apply("ReduceMax", keepdims=0)

    def is_regular(self) -> "Term":
        """Where it is finite, and not zero."""
        return (abs(self) > 0) & (abs(self) < math.inf)

    def __gt__(self, other: TermLike) -> "Term":
        # Some runtimes' Greater takes a NaN for a number, and a pass may run after the one that replaces that op.
        return self.like(other) < self if isinstance(self.add, Inserter) else super().__gt__(other)

    def __neg__(self) -> "Term":
        return self.apply("Neg")

    def __abs__(self) -> "Term":
        return self.apply("Abs")

    def __add__(self, other: TermLike) -> "Term":
        return self.apply("Add", other)

    def __sub__(self, other: TermLike) -> "Term":
        return self.apply("Sub", other)

    def __mul__(self, other: TermLike) -> "Term":
        return self.apply("Mul", other)

    def __truediv__(self, other: TermLike) -> "Term":
        return self.apply("Div", other)

    def __rsub__(self, other: float) -> "Term":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Term":
        return self.like(other) / self

    __radd__ = __add__
    __rmul__ = __mul__


def as_term(x: ir.Value, dtype: ir.DataType) -> Term:
    """For a value that has this type already, though the graph may not say so yet."""
    return Term(typed(x, dtype))


def evaluate(formula: Callable[..., Term], *operands: ir.Value | float, in_float64: bool = False) -> ir.Value:
    """A kernel's result by a formula, computed in the type that eager computes in, or in float64 and then rounded."""
    types = [dtype_of(x) for x in operands if isinstance(x, ir.Value)]
    result = eager_type() or next((dtype for dtype in types if dtype.is_floating_point()), FLOAT)
    given = [Term.of(x, opmath(result)) for x in operands]
    value = formula(*(x.to(DOUBLE) if in_float64 else x for x in given)).to(opmath(result))
    # With float32 in place of half inputs, the caller rounds.
    return value.to(result).value if result in HALF_TYPES and result in types else value.value
