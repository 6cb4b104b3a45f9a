"""`sort` and `topk`, from a TopK that may be unstable and may want finite items."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import torch

from faithful_ops.onnx.checks import require
from faithful_ops.onnx.context import RefusedError, branches_are_cheap, context, target_has, target_suffers
from faithful_ops.onnx.control_flow import replaced_if
from faithful_ops.onnx.graph import DOUBLE, FLOAT, INT32, INT64, cast, const, dtype_of, op, opmath, rank_of, shape_of
from faithful_ops.onnx.patterns import made_by
from faithful_ops.onnx.sizes import Size, cut, ints, scalar, size
from faithful_ops.onnx.target import Fault
from faithful_ops.onnx.terms import Term, as_term
from faithful_ops.ops.entries import shorthand
from faithful_ops.registry import Call, kernel

_LONGEST_IN_INT32 = math.isqrt(2**31 - 1)
_NOT_FINITE = "a NaN lands anywhere; on a GPU, an infinity or an extreme integer loses to the padding"
_SHORTEST_PADDED = 257
"""On fewer items, an integer wins its tie with the padding."""
_MOST_EXPERTS = 512


def _keys(x: ir.Value, dtype: ir.DataType) -> tuple[ir.Value, Term | None]:
    """Values in x's order, with NaN last, that stop short of the ends of their type's range.

    Without a wider type that merges the few items at each end. The second result then numbers those by their distance
    beyond the others, which have 0.
    """
    if not dtype.is_floating_point():
        wide = INT64 if target_has("TopK", INT64) or dtype.bitwidth == 64 else INT32
        if dtype != INT64 or not target_has("TopK", INT64):
            return cast(x, wide), None
        lowest, highest = int(INT64.min), int(INT64.max)
        beyond = op.Sub(x, op.Clip(x, const(lowest + 2), const(highest - 2)))
        return op.Clip(x, const(lowest + 1), const(highest - 1)), Term.of(beyond, FLOAT)
    if made_by(x, "Sigmoid", "Softmax", past=("Cast", "Identity")):
        # A router's weights lie between 0 and 1, or are NaN.
        return Term.of(x, opmath(dtype)).unless(op.IsNaN(x), 2).value, None
    items = Term.of(x, DOUBLE if dtype == FLOAT and target_has("TopK", DOUBLE) else opmath(dtype))
    largest, is_nan = items.limits.max, op.IsNaN(x)
    # Beside a Python zero, NumPy 1 would take the step in float64.
    step = float(largest - np.nextafter(largest, np.zeros_like(largest)))
    nan, top, plain = (float(largest) - steps * step for steps in (1, 2, 3))
    keys = items.apply("Clip", -top, top).unless(is_nan, nan).value
    if items.dtype != dtype:
        return keys, None
    return keys, ((items - items.apply("Clip", -plain, plain)) * (1 / step)).apply("Clip", -4, 4).unless(is_nan, 5)


def _first_in_order(
    keys: ir.Value, beyond: Term | None, k: Size, axis: int, largest: bool, in_order: bool = True
) -> ir.Value:
    """The indices of the first k. Items that `beyond` tells apart take the same places by either key."""
    _, order = op.TopK(keys, ints(k), axis=axis, largest=largest, sorted=in_order or beyond is not None)
    if beyond is None:
        return order

    def with_ends_in_order() -> ir.Value:
        ends, places = op.TopK(beyond.value, ints(k), axis=axis, largest=largest)
        return op.Where(as_term(ends, beyond.dtype).equals(0).value, order, places)

    if not branches_are_cheap():
        return with_ends_in_order()
    has_ends = abs(beyond).apply("ReduceSum", keepdims=0) > 0
    return replaced_if("ends", has_ends.value, [order], lambda: [with_ends_in_order()], INT64)[0]


def _first_few(x: ir.Value, k: Size, axis: int, largest: bool, in_order: bool) -> ir.Value:
    """Keys take twice as long as picking a few items of many does. So they are made only if the pick is in doubt."""
    dtype = opmath(dtype_of(x))
    values, order = op.TopK(cast(x, dtype), ints(k), axis=axis, largest=largest, sorted=in_order)
    # This is finite unless x holds a NaN, or an item near the end of the range was picked.
    nan_or_zero = op.Min(op.Abs(op.ReduceSum(cast(x, dtype), keepdims=0)), const(0, dtype))
    doubt = ~(as_term(values, dtype).apply("ReduceSumSquare", keepdims=0).along("Add", nan_or_zero) < math.inf)

    def by_keys() -> list[ir.Value]:
        return [_first_in_order(*_keys(x, dtype_of(x)), k, axis, largest, in_order)]

    return replaced_if("doubt", doubt.value, [order], by_keys, INT64)[0]


def _ties_in_order(keys: Sequence[ir.Value], order: ir.Value, axis: int, length: Size) -> ir.Value:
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
    ordered = [op.GatherElements(x, order, axis=axis) for x in keys]
    same = (op.Equal(x, op.Concat(cut(x, axis, 0, 1), cut(x, axis, 0, -1), axis=axis)) for x in ordered)
    runs = op.CumSum(op.Cast(op.Not(functools.reduce(op.And, same)), to=dtype), const(axis))
    places = order if dtype == INT64 else op.Gather(op.Range(const(0, dtype), count, const(1, dtype)), order)
    _, within = op.TopK(op.Add(op.Mul(runs, count), places), ints(length), axis=axis, largest=0)
    return op.Cast(op.GatherElements(places, within, axis=axis), to=INT64)


def stable_order(x: ir.Value, dtype: ir.DataType, axis: int, length: Size, descending: bool = False) -> ir.Value:
    """The indices that sort x, with equal items in the order that they had. A NaN counts as the largest."""
    keys, beyond = _keys(x, dtype)
    order = _first_in_order(keys, beyond, length, axis, descending)
    if not target_suffers(Fault.TOP_K_IS_UNSTABLE):
        return order
    return _ties_in_order([keys] if beyond is None else [keys, beyond.value], order, axis, length)


def _follows_cpu_ties(x: ir.Value) -> bool:
    is_cpus = context().device == "cpu" and not context().target.eager_on_gpu
    return is_cpus and dtype_of(x).is_floating_point() and 1 in context().results_read


def _as_eager_on_level_rows(
    x: ir.Value, order: ir.Value, length: int, k: int, axis: int, largest: bool, in_order: bool
) -> ir.Value:
    """Eager leaves the order of ties open. But a router of zeros, or a padded token, gives every expert one score."""
    picks = torch.zeros(length).topk(k, 0, largest, in_order).indices.numpy()
    if (picks == np.arange(k)).all():
        return order
    wide = cast(x, dtype := opmath(dtype_of(x)))
    is_level = op.Equal(op.ReduceL1(op.Sub(wide, cut(wide, axis, 0, 1)), [axis]), const(0, dtype))
    return op.Where(is_level, const(picks.reshape(-1, *[1] * (rank_of(x) - 1 - axis))), order)


def _has_nothing_to_sort(call: Call) -> bool:
    return not rank_of(call.self) or 0 in shape_of(call.self)


def _needs_keys(call: Call) -> bool:
    if _has_nothing_to_sort(call) or not target_suffers(Fault.TOP_K_NEEDS_FINITE_ITEMS):
        return False
    is_long = not isinstance(length := shape_of(call.self)[call.dim], int) or length >= _SHORTEST_PADDED
    may_tie = call.self.dtype in (INT32, INT64) and is_long and target_has("TopK", INT64)
    return dtype_of(call.self).is_floating_point() or may_tie


def _moves_halves(call: Call) -> bool:
    return _has_nothing_to_sort(call) or target_has("GatherElements", call.self.dtype)


_sorting = shorthand(kernel, family="arguments", bound="exact", takes_half=_moves_halves)


@_sorting("topk", fixes=_NOT_FINITE, when=_needs_keys)
def aten_topk(
    self: ir.Value, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[ir.Value, ir.Value]:
    """topk(Tensor self, SymInt k, int dim=-1, bool largest=True, bool sorted=True) -> (Tensor, Tensor)"""
    length = shape_of(self)[dim]
    are_few = isinstance(k, int) and (not isinstance(length, int) or 8 * k < length)
    if are_few and dtype_of(self).is_floating_point() and branches_are_cheap():
        order = _first_few(self, k, dim, largest, sorted)
    else:
        order = _first_in_order(*_keys(self, dtype_of(self)), k, dim, largest, sorted)
    if isinstance(k, int) and isinstance(length, int) and 0 < k < length <= _MOST_EXPERTS and _follows_cpu_ties(self):
        order = _as_eager_on_level_rows(self, order, length, k, dim % rank_of(self), largest, sorted)
    return op.GatherElements(self, order, axis=dim), order


@_sorting("sort", fixes=_NOT_FINITE, when=_needs_keys)
def aten_sort(self: ir.Value, dim: int = -1, descending: bool = False) -> tuple[ir.Value, ir.Value]:
    """sort(Tensor self, int dim=-1, bool descending=False) -> (Tensor values, Tensor indices)"""
    return aten_topk(self, size(self, dim % rank_of(self)), dim, descending)


@_sorting("sort.stable", fixes="`stable` does not export")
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
