"""The reference form of the bags: gather every row, and scatter it onto its bag."""
# mypy: disable-error-code="arg-type,assignment,attr-defined,index,operator,return-value,type-var,union-attr"

from __future__ import annotations

import math

from onnxscript import DOUBLE, INT64, ir
from onnxscript.function_libs.torch_lib.tensor_typing import TFloat
from onnxscript.onnx_opset import opset18 as op

from faithful_ops.ops.reference_forms import reference_form

_FIXES = "a Loop over the bags; int32 indices do not load; results 2 to 4 are filler"
_BOUND = "max is exact; sum and mean are computed in float64, and then rounded"

_MODE_SUM, _MODE_MEAN, _MODE_MAX = range(3)


def _scatter_onto_bags(
    items: TFloat,
    owners: INT64,
    num_bags: INT64,
    start: float,
    reduction: str,
) -> TFloat:
    """Combine row i of items into row owners[i]. A spare last row takes those of no bag."""
    width = op.Shape(items, start=1)
    shape = op.Concat(op.Add(num_bags, 1), width, axis=0)
    bags = op.Expand(op.CastLike(start, items), shape)
    index = op.Expand(op.Unsqueeze(owners, [1]), op.Shape(items))
    return op.ScatterElements(bags, index, items, reduction=reduction)


def _bag_maxima(
    rows: DOUBLE,
    ids: INT64,
    owners: INT64,
    num_bags: INT64,
) -> tuple[DOUBLE, INT64]:
    """Each bag's maxima, and the indices that they came from. An empty bag has zeros."""
    total = op.Size(ids)
    positions = op.Unsqueeze(op.Range(0, total, 1), [1])
    # PyTorch compares with `>`, so a NaN wins in a bag's first row, and loses in any other.
    firsts = _scatter_onto_bags(positions, owners, num_bags, total, "min")
    is_first = op.Equal(positions, op.Gather(firsts, owners))
    for_nan = op.Cast(op.Where(is_first, math.inf, -math.inf), to=DOUBLE.dtype)
    keys = op.Where(op.IsNaN(rows), for_nan, rows)
    largest = _scatter_onto_bags(keys, owners, num_bags, -math.inf, "max")
    # The first of equal rows wins. An empty bag points at zeros that follow the last row.
    winners = op.Where(op.Equal(keys, op.Gather(largest, owners)), positions, total)
    winners = op.Slice(_scatter_onto_bags(winners, owners, num_bags, total, "min"), [0], [-1])
    maxima = op.GatherElements(op.Pad(rows, [0, 0, 1, 0]), winners)
    return maxima, op.Gather(op.Pad(ids, [0, 1]), winners)


def _embedding_bag(
    weight: TFloat,
    indices: INT64,
    offsets: INT64,
    mode: int,
    per_sample_weights: TFloat | None,
    include_last_offset: bool,
    padding_idx: int,
    forward_only: bool,
) -> tuple[TFloat, INT64, INT64, INT64]:
    """The four results of PyTorch's CPU kernel. A negative padding_idx stands for none."""
    ids = op.Cast(op.Reshape(indices, [-1]), to=INT64.dtype)
    offsets_int64 = op.Cast(offsets, to=INT64.dtype)
    starts = op.Slice(offsets_int64, [0], [-1]) if include_last_offset else offsets_int64
    num_bags, total = op.Shape(starts), op.Size(ids)
    positions = op.Range(0, total, 1)

    # An index's bag is the number of bags that start at or before it, less one.
    zeros = op.Expand(0, op.Add(op.Shape(ids), 1))
    marks = op.ScatterElements(zeros, starts, op.Expand(1, num_bags), reduction="add")
    offset2bag = op.Sub(op.CumSum(op.Slice(marks, [0], [-1]), 0), 1)

    # PyTorch ends the last bag at len(indices), even if indices has two axes.
    length = op.Shape(indices, end=1)
    is_counted = op.Less(positions, length)
    if padding_idx >= 0:
        is_counted = op.And(is_counted, op.Not(op.Equal(ids, padding_idx)))
    owners = op.Where(is_counted, offset2bag, num_bags)
    ones = op.Unsqueeze(op.Expand(1, op.Shape(ids)), [1])
    counts = op.Slice(_scatter_onto_bags(ones, owners, num_bags, 0, "add"), [0], [-1])
    # Its fast path for sums ends that bag at the last offset, or else at the last index.
    is_fast = mode != _MODE_MAX and padding_idx < 0 and weight.dtype != DOUBLE.dtype
    if is_fast:
        end = op.Gather(offsets_int64, -1) if include_last_offset else total
        owners = op.Where(op.Less(positions, end), offset2bag, num_bags)

    # Gather would count a negative index from the end. It refuses one past the end.
    in_table = op.Where(op.Less(ids, 0), op.Shape(weight, end=1), ids)
    # In float64, the order of a long sum does not show in the result.
    rows = op.Cast(op.Gather(weight, in_table), to=DOUBLE.dtype)
    if per_sample_weights is not None:
        factors = op.Cast(per_sample_weights, to=DOUBLE.dtype)
        rows = op.Mul(rows, op.Reshape(factors, [-1, 1]))

    # The last three results are for the backward pass. A sum leaves some of them unfilled.
    offset2bag = op.Slice(offset2bag, [0], [0] if is_fast and mode == _MODE_SUM else length)
    bag_size = op.Squeeze(counts, [1])
    if mode == _MODE_SUM and forward_only and include_last_offset:
        bag_size = op.Pad(bag_size, [0, 1])
    if mode == _MODE_MAX:
        output, max_indices = _bag_maxima(rows, ids, owners, num_bags)
    else:
        output = op.Slice(_scatter_onto_bags(rows, owners, num_bags, 0.0, "add"), [0], [-1])
        max_indices = bag_size
    if mode == _MODE_MEAN:
        output = op.Div(output, op.Cast(op.Max(counts, 1), to=DOUBLE.dtype))

    is_int32 = indices.dtype == offsets.dtype == ir.DataType.INT32
    index_type = ir.DataType.INT32 if is_int32 else ir.DataType.INT64
    others = (op.Cast(x, to=index_type) for x in (offset2bag, bag_size, max_indices))
    return op.Cast(output, to=weight.dtype), *others


@reference_form("aten::embedding_bag", "aten::_embedding_bag_forward_only", fixes=_FIXES, bound=_BOUND)
def aten_embedding_bag(
    weight: TFloat,
    indices: INT64,
    offsets: INT64,
    scale_grad_by_freq: bool = False,
    mode: int = _MODE_SUM,
    sparse: bool = False,
    per_sample_weights: TFloat | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[TFloat, INT64, INT64, INT64]:
    """_embedding_bag_forward_only(Tensor weight, Tensor indices, Tensor offsets,
    bool scale_grad_by_freq=False, int mode=0, bool sparse=False,
    Tensor? per_sample_weights=None, bool include_last_offset=False, int padding_idx=-1)
    -> (Tensor, Tensor, Tensor, Tensor)
    """

    options = mode, per_sample_weights, include_last_offset, padding_idx
    return _embedding_bag(weight, indices, offsets, *options, forward_only=True)


@reference_form("aten::embedding_bag.padding_idx", fixes=_FIXES, bound=_BOUND)
def aten_embedding_bag_padding_idx(
    weight: TFloat,
    indices: INT64,
    offsets: INT64,
    scale_grad_by_freq: bool = False,
    mode: int = _MODE_SUM,
    sparse: bool = False,
    per_sample_weights: TFloat | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[TFloat, INT64, INT64, INT64]:
    """embedding_bag.padding_idx(Tensor weight, Tensor indices, Tensor offsets,
    bool scale_grad_by_freq, int mode, bool sparse, Tensor? per_sample_weights,
    bool include_last_offset, int? padding_idx) -> (Tensor, Tensor, Tensor, Tensor)
    """

    if padding_idx is None:
        padding_idx = -1
    elif padding_idx < 0:
        # Only this overload counts from the end of the table.
        if not isinstance(weight.shape[0], int):
            raise NotImplementedError("a negative padding_idx needs a table of a fixed length")
        padding_idx += weight.shape[0]
    options = mode, per_sample_weights, include_last_offset, padding_idx
    return _embedding_bag(weight, indices, offsets, *options, forward_only=True)


@reference_form("aten::_embedding_bag", fixes=_FIXES, bound=_BOUND)
def aten__embedding_bag(
    weight: TFloat,
    indices: INT64,
    offsets: INT64,
    scale_grad_by_freq: bool = False,
    mode: int = _MODE_SUM,
    sparse: bool = False,
    per_sample_weights: TFloat | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[TFloat, INT64, INT64, INT64]:
    """_embedding_bag(Tensor weight, Tensor indices, Tensor offsets,
    bool scale_grad_by_freq=False, int mode=0, bool sparse=False,
    Tensor? per_sample_weights=None, bool include_last_offset=False, int padding_idx=-1)
    -> (Tensor, Tensor, Tensor, Tensor)
    """

    options = mode, per_sample_weights, include_last_offset, padding_idx
    return _embedding_bag(weight, indices, offsets, *options, forward_only=False)
