"""`sort` and `topk`, from a TopK that may be unstable and may want finite items."""

import math

import numpy as np
import onnx_ir as ir

from faithful_ops.catalogue import Call, kernel
from faithful_ops.context import RefusedError, context, target_has, target_suffers
from faithful_ops.ops.building.graph import (
    FLOAT,
    INT32,
    INT64,
    Size,
    const,
    cut,
    dtype_of,
    ints,
    op,
    opmath,
    rank_of,
    require,
    scalar,
    shape_of,
    size,
)
from faithful_ops.ops.building.real import Real
from faithful_ops.targets import Fault

_LONGEST_IN_INT32 = math.isqrt(2**31 - 1)
_NOT_FINITE = "on a GPU, an infinity loses to the padding and a NaN lands anywhere"
_BOUND = "exact, but the four largest finite magnitudes of float32, or of float64, count as equal"


def _sort_keys(x: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Values in x's order, with NaN last. Floating ones are finite, and short of the end of their type's range."""
    if not dtype.is_floating_point():
        wide = INT64 if target_has("TopK", INT64) or dtype.bitwidth == 64 else INT32
        return op.Cast(x, to=wide) if wide != dtype else x
    items = Real.of(x, opmath(dtype))
    if not target_suffers(Fault.TOP_K_NEEDS_FINITE_ITEMS):
        return items.value
    largest = items.limits.max
    # Beside a Python zero, NumPy 1 would take the step in float64.
    step = float(largest - np.nextafter(largest, np.zeros_like(largest)))
    nan, infinity, finite = (float(largest) - steps * step for steps in (1, 2, 3))
    # The second term is too small to change a finite item, and lifts an infinity past them all.
    keys = items.apply("Clip", -finite, finite) + items * 2.0**-60
    return keys.apply("Clip", -infinity, infinity).unless(op.IsNaN(items.value), nan).value


def _ties_in_order(keys: ir.Value, order: ir.Value, axis: int, length: Size) -> ir.Value:
    """Sort again, by the number of each run of equal keys and then by position. No two of those are equal."""
    # In float32 they round past 4,096 items, where such a target's TopK is stable by itself.
    dtype = next(dtype for dtype in (INT64, INT32, FLOAT) if target_has("TopK", dtype))
    count = scalar(length)
    if dtype == INT32:
        rule = f"a stable sort for this target takes at most {_LONGEST_IN_INT32} items"
        if isinstance(length, int) and length > _LONGEST_IN_INT32:
            raise RefusedError(rule, "leave out `stable`, or export for another target")
        count = op.Add(count, require(op.LessOrEqual(count, const(_LONGEST_IN_INT32)), rule))
    count = op.Cast(count, to=dtype)
    before = op.Concat(cut(keys, axis, 0, 1), cut(keys, axis, 0, -1), axis=axis)
    runs = op.CumSum(op.Cast(op.Not(op.Equal(keys, before)), to=dtype), const(axis))
    places = order if dtype == INT64 else op.Gather(op.Range(const(0, dtype), count, const(1, dtype)), order)
    _, within = op.TopK(op.Add(op.Mul(runs, count), places), ints(length), axis=axis, largest=0)
    return op.Cast(op.GatherElements(places, within, axis=axis), to=INT64)


def stable_order(x: ir.Value, dtype: ir.DataType, axis: int, length: Size, descending: bool = False) -> ir.Value:
    """The indices that sort x, with equal items in the order that they had. A NaN counts as the largest."""
    keys, order = op.TopK(_sort_keys(x, dtype), ints(length), axis=axis, largest=descending)
    return _ties_in_order(keys, order, axis, length) if target_suffers(Fault.TOP_K_IS_UNSTABLE) else order


def _has_nothing_to_sort(call: Call) -> bool:
    return not rank_of(call.self) or 0 in shape_of(call.self)


def _needs_finite_keys(call: Call) -> bool:
    is_floating = dtype_of(call.self).is_floating_point()
    return is_floating and not _has_nothing_to_sort(call) and target_suffers(Fault.TOP_K_NEEDS_FINITE_ITEMS)


def _keys_are_worth_it(call: Call) -> bool:
    """They take twice as long as picking a few items of many does. Beside a sort they cost little."""
    if not _needs_finite_keys(call):
        return False
    length = shape_of(call.self)[call.dim]
    is_most_of_a_sort = isinstance(call.k, int) and isinstance(length, int) and 8 * call.k >= length
    return is_most_of_a_sort or Fault.TOP_K_NEEDS_FINITE_ITEMS not in context().target.borrowed_faults


def _moves_halves(call: Call) -> bool:
    return _has_nothing_to_sort(call) or target_has("GatherElements", call.self.dtype)


@kernel(
    "aten::topk", family="arguments", fixes=_NOT_FINITE, bound=_BOUND, when=_keys_are_worth_it, takes_half=_moves_halves
)
def aten_topk(
    self: ir.Value, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[ir.Value, ir.Value]:
    """topk(Tensor self, SymInt k, int dim=-1, bool largest=True, bool sorted=True) -> (Tensor, Tensor)"""
    _, order = op.TopK(_sort_keys(self, dtype_of(self)), ints(k), axis=dim, largest=largest, sorted=sorted)
    return op.GatherElements(self, order, axis=dim), order


@kernel(
    "aten::sort", family="arguments", fixes=_NOT_FINITE, bound=_BOUND, when=_needs_finite_keys, takes_half=_moves_halves
)
def aten_sort(self: ir.Value, dim: int = -1, descending: bool = False) -> tuple[ir.Value, ir.Value]:
    """sort(Tensor self, int dim=-1, bool descending=False) -> (Tensor values, Tensor indices)"""
    return aten_topk(self, size(self, dim % rank_of(self)), dim, descending)


@kernel(
    "aten::sort.stable", family="arguments", fixes="`stable` does not export", bound=_BOUND, takes_half=_moves_halves
)
def aten_sort_stable(
    self: ir.Value, stable: bool | None = None, dim: int = -1, descending: bool = False
) -> tuple[ir.Value, ir.Value]:
    """sort.stable(Tensor self, *, bool? stable, int dim=-1, bool descending=False) -> (Tensor, Tensor)"""
    if _has_nothing_to_sort(Call(self=self)):
        return self, op.Expand(const(0), op.Shape(self))
    axis = dim % rank_of(self)
    if not stable:
        return aten_topk(self, size(self, axis), axis, descending)
    order = stable_order(self, dtype_of(self), axis, size(self, axis), descending)
    return op.GatherElements(self, order, axis=axis), order
