"""Running totals for any associative op, along an axis of any length.

In each pass, every item takes in the one that lies a distance before it, and then the distance doubles. After
ceil(log2(n)) passes, each item is the total of its whole prefix.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

import onnx_ir as ir

from faithful_ops.onnx.checks import within_32_bits
from faithful_ops.onnx.control_flow import repeat
from faithful_ops.onnx.graph import FLOAT, INT64, const, op
from faithful_ops.onnx.sizes import Size, cut, ints

Binary: TypeAlias = Callable[[ir.Value, ir.Value], ir.Value]


_POWERS_OF_2 = [2**turn for turn in range(62)]


def doublings(length: ir.Value) -> ir.Value:
    """How often 1 must be doubled to reach `length`, as a scalar."""
    return op.ReduceSum(op.Cast(op.Less(const(_POWERS_OF_2), length), to=INT64), keepdims=0)


def distances_for(length: int) -> list[int]:
    return _POWERS_OF_2[: max(length - 1, 0).bit_length()]


def running_totals(name: str, combine: Binary, x: ir.Value, axis: int, length: Size, dtype: ir.DataType) -> ir.Value:
    """The total of each prefix under `combine(later, earlier)`. A dynamic length takes a Loop of log2(n) passes."""

    def take_in(totals: ir.Value, distance: Size) -> ir.Value:
        earlier, later = cut(totals, axis, 0, op.Neg(ints(distance))), cut(totals, axis, distance)
        return op.Concat(cut(totals, axis, 0, distance), combine(later, earlier), axis=axis)

    if isinstance(length, int):
        return functools.reduce(take_in, distances_for(length), x)
    distances = const(_POWERS_OF_2)
    return repeat(name, doublings(length), lambda turn, totals: take_in(totals, op.Gather(distances, turn)), x, dtype)


def running_products(name: str, x: ir.Value, axis: int, length: Size, dtype: ir.DataType) -> ir.Value:
    def estimate() -> ir.Value:
        # A factor of 0 keeps all the later products at 0.
        return op.Exp(op.CumSum(op.Max(op.Log(op.Abs(op.Cast(x, to=FLOAT))), const(-1e30, FLOAT)), const(axis)))

    products = running_totals(name, op.Mul, x, axis, length, dtype)
    return within_32_bits(products, estimate) if dtype == INT64 else products
