"""Sizes that are static or dynamic, and the ops that take them. Their arithmetic stays in Python while it can."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

import onnx_ir as ir

from faithful_ops.onnx.graph import INT64, const, emit, op, typed

Size: TypeAlias = int | ir.Value
"""A size: an int when it is static, else an INT64 tensor of one element."""


END = 2**63 - 1
"""A Slice end that means "all the rest"."""


def size(x: ir.Value, axis: int) -> Size:
    if x.shape is not None and isinstance(static := x.shape[axis], int):
        return static
    return as_size(op.Shape(x, start=axis, end=axis + 1 or END))


def as_size(length: ir.Value) -> ir.Value:
    """Note that a value is a vector of one INT64, which spares `ints` a Reshape."""
    return typed(length, INT64, [1])


def _as_vector(x: ir.Value) -> ir.Value:
    return x if x.shape is not None and len(x.shape) == 1 else op.Reshape(x, [-1])


def ints(*items: Size) -> ir.Value:
    """A 1-D INT64 tensor, from static and dynamic sizes or whole shapes."""
    if all(isinstance(item, int) for item in items):
        return const(items)
    parts = [const([item]) if isinstance(item, int) else _as_vector(item) for item in items]
    return op.Concat(*parts, axis=0) if len(parts) > 1 else parts[0]


def scalar(count: Size) -> ir.Value:
    return const(count) if isinstance(count, int) else op.Reshape(count, const([]))


def arange(count: Size) -> ir.Value:
    return op.Range(const(0), scalar(count), const(1))


def reshape(x: ir.Value, *sizes: Size) -> ir.Value:
    """Reshape to sizes that are all given; any may be zero."""
    return op.Reshape(x, ints(*sizes), allowzero=1)


def cut(x: ir.Value, axis: int, start: Size, end: Size = END) -> ir.Value:
    return op.Slice(x, ints(start), ints(end), [axis])


def pad_end(x: ir.Value, axis: int, count: Size) -> ir.Value:
    """Append zeros to a floating tensor."""
    if isinstance(count, int) and count == 0:
        return x
    return op.Pad(x, ints(0, count), None, [axis])


def _arithmetic(on_ints: Callable[[int, int], int], op_type: str) -> Callable[[Size, Size], Size]:
    def combine(a: Size, b: Size) -> Size:
        if isinstance(a, int) and isinstance(b, int):
            return on_ints(a, b)
        if a is b and op_type in ("Min", "Max"):
            return a
        return as_size(emit(op_type, *(const([x]) if isinstance(x, int) else x for x in (a, b))))

    return combine


plus = _arithmetic(operator.add, "Add")
minus = _arithmetic(operator.sub, "Sub")
times = _arithmetic(operator.mul, "Mul")
over = _arithmetic(operator.floordiv, "Div")
smaller = _arithmetic(min, "Min")
larger = _arithmetic(max, "Max")


def count_of(sizes: Sequence[Size]) -> Size:
    """The product of sizes."""
    static = math.prod(size for size in sizes if isinstance(size, int))
    dynamic = [ints(size) for size in sizes if not isinstance(size, int)]
    return as_size(functools.reduce(op.Mul, dynamic + [const([static])] * (static != 1))) if dynamic else static


def shares(count: ir.Value, parts: ir.Value) -> ir.Value:
    """The quotient, rounded up."""
    return op.Div(op.Add(count, op.Sub(parts, const([1]))), parts)


def at_most(size: Size, limit: int) -> bool:
    """Whether the size is known at export, and within the limit."""
    return isinstance(size, int) and size <= limit


def broadcast_sizes(first: Sequence[Size], second: Sequence[Size]) -> list[Size]:
    def both(a: Size, b: Size) -> Size:
        if a == b or b == 1 or (isinstance(a, int) and a != 1):
            return a
        return b if a == 1 or isinstance(b, int) else op.Where(op.Equal(a, const([1])), b, a)

    rank = max(len(first), len(second))
    return list(map(both, *([*[1] * (rank - len(sizes)), *sizes] for sizes in (first, second))))
