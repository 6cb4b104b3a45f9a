"""Arithmetic on sizes, which stays in Python as long as they are known at export."""

import operator
from collections.abc import Callable, Sequence

from faithful_ops.onnx.graph import Size, const, op


def _on_sizes(on_ints: Callable[[int, int], int], op_type: str) -> Callable[[Size, Size], Size]:
    def combine(a: Size, b: Size) -> Size:
        if isinstance(a, int) and isinstance(b, int):
            return on_ints(a, b)
        if a is b and op_type in ("Min", "Max"):
            return a
        return getattr(op, op_type)(*(const([x]) if isinstance(x, int) else x for x in (a, b)))

    return combine


plus = _on_sizes(operator.add, "Add")
minus = _on_sizes(operator.sub, "Sub")
times = _on_sizes(operator.mul, "Mul")
over = _on_sizes(operator.floordiv, "Div")
smaller = _on_sizes(min, "Min")
larger = _on_sizes(max, "Max")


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
