"""The ATen spellings of embedding_bag: their arguments, checks and four results."""

import onnx_ir as ir

from faithful_ops.catalogue import kernel
from faithful_ops.context import RefusedError, context
from faithful_ops.ops.building.graph import (
    INT32,
    INT64,
    Size,
    arange,
    cast,
    const,
    cut,
    dtype_of,
    ints,
    narrow_to,
    op,
    rank_of,
    require,
    reshape,
    scalar,
    shape_of,
    size,
)
from faithful_ops.ops.embedding_bag.equal import equal_length, reduce_equal_bags
from faithful_ops.ops.embedding_bag.reduce import (
    MAX,
    MEAN,
    NO_PADDING,
    SUM,
    bag_argmaxima,
    bag_maxima,
    bag_sums,
    filler_row,
)
from faithful_ops.ops.embedding_bag.table import Table, table_for
from faithful_ops.ops.embedding_bag.tiles import Bags, take

BagResults = tuple[ir.Value, ir.Value, ir.Value, ir.Value]

_FIXES = "a Loop over bags, tens of times slower; int32 does not load; float64 loses bits; results 2 to 4 are filler"
_BOUND = "max is exact; sum and mean are within (min(L, 256) + L / 256 + 1) u of the sum of magnitudes"


def _check_bag_arguments(
    weight: ir.Value, indices: ir.Value, offsets: ir.Value, mode: int, weights: ir.Value | None
) -> None:
    """What eager rejects and tracing lets through."""
    if mode not in (SUM, MEAN, MAX):
        raise RefusedError(f"mode is {mode}", "use 0 (sum), 1 (mean) or 2 (max)")
    for name, value, ranks in (("weight", weight, (2,)), ("indices", indices, (1, 2)), ("offsets", offsets, (1,))):
        if rank_of(value) not in ranks:
            raise RefusedError(f"{name} has {rank_of(value)} dimensions", f"reshape it to {ranks[0]}")
    if weights is not None and weights.dtype != weight.dtype:
        raise RefusedError(
            f"per_sample_weights is {weights.dtype} but weight is {weight.dtype}", "cast it to weight's type"
        )


def _checked_ids(indices: ir.Value) -> ir.Value:
    """Gather refuses an index past the table, but would count a negative one from the end."""
    ids = op.Reshape(cast(indices, INT64), [-1])
    lowest = op.ReduceMin(op.Concat(ids, const([0]), axis=0))
    return op.Add(ids, require(op.Equal(lowest, const(0)), "embedding_bag: indices must not be negative"))


def _checked_bounds(offsets: ir.Value, total: Size, include_last_offset: bool) -> ir.Value:
    """[bags + 1]: where each bag starts, and where the last one ends."""
    bounds = op.Concat(cast(offsets, INT64), ints(total), axis=0)
    starts_at_zero = op.Equal(cut(cast(offsets, INT64), 0, 0, 1), const(0))
    rising = op.LessOrEqual(cut(bounds, 0, 0, -1), cut(bounds, 0, 1))
    rule = "embedding_bag: offsets must start at 0, never fall, and stay within indices"
    bounds = op.Add(bounds, require(op.Concat(starts_at_zero, rising, axis=0), rule))
    return cut(bounds, 0, 0, -1) if include_last_offset else bounds


def _ragged_bags(
    ids: ir.Value, bounds: ir.Value, weights: ir.Value | None, padding_idx: int
) -> tuple[Bags, ir.Value | None]:
    """The bags and their weights, with padding taken out."""
    if padding_idx != NO_PADDING:
        kept = op.Not(op.Equal(ids, const(padding_idx)))
        kept_before = op.CumSum(op.Concat(const([0]), cast(kept, INT64), axis=0), const(0))
        bounds = op.GatherElements(kept_before, bounds)
        ids = op.Compress(ids, kept, axis=0)
        weights = None if weights is None else op.Compress(weights, kept, axis=0)
    starts = cut(bounds, 0, 0, -1)
    return Bags(ids, starts, op.Sub(cut(bounds, 0, 1), starts)), weights


def _bag_of_each_index(bounds: ir.Value, total: Size) -> ir.Value:
    """offset2bag, with no reducing scatter: mark where each bag that is not empty starts, and count marks."""
    starts = cut(bounds, 0, 0, -1)
    filled = op.Less(starts, cut(bounds, 0, 1))
    marks = op.ConstantOfShape(op.Add(ints(total), const([1])), value=ir.tensor([0], INT64))
    # Empty bags all write to one spare slot at the end.
    marks = op.ScatterElements(marks, op.Where(filled, starts, scalar(total)), cast(filled, INT64))
    names = op.Concat(const([0]), op.Compress(arange(size(starts, 0)), filled, axis=0), axis=0)
    return take(names, op.CumSum(cut(marks, 0, 0, -1), const(0)))


@kernel(
    "aten::embedding_bag",
    "aten::_embedding_bag",
    "aten::_embedding_bag_forward_only",
    family="embedding_bag",
    fixes=_FIXES,
    bound=_BOUND,
    takes_half=True,
)
def aten_embedding_bag(
    weight: ir.Value,
    indices: ir.Value,
    offsets: ir.Value,
    scale_grad_by_freq: bool = False,
    mode: int = SUM,
    sparse: bool = False,
    per_sample_weights: ir.Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int = NO_PADDING,
) -> BagResults:
    """_embedding_bag(Tensor weight, Tensor indices, Tensor offsets, bool scale_grad_by_freq=False,
    int mode=0, bool sparse=False, Tensor? per_sample_weights=None, bool include_last_offset=False,
    int padding_idx=-1) -> (Tensor, Tensor, Tensor, Tensor)
    """
    _check_bag_arguments(weight, indices, offsets, mode, per_sample_weights)
    rows = shape_of(weight)[0]
    # At this level a negative padding_idx means none, not a row counted from the end.
    if padding_idx < 0 or (isinstance(rows, int) and padding_idx >= rows):
        padding_idx = NO_PADDING
    table = table_for(weight, indices)
    if rows == 0:
        # Unused slots need a row to point at.
        filler = op.Expand(const(0, table.compute_type), ints(1, size(weight, 1)))
        filler.dtype = table.compute_type
        table = Table(filler)
    dtype, total = table.compute_type, size(indices, 0) if rank_of(indices) == 1 else op.Size(indices)
    weights = None if per_sample_weights is None else cast(per_sample_weights, dtype)
    ids = _checked_ids(indices)
    bounds = _checked_bounds(offsets, total, include_last_offset)
    bags, kept_weights = _ragged_bags(ids, bounds, weights, padding_idx)

    length = None if include_last_offset else equal_length(indices, offsets)
    counts = bags.lengths
    if length is not None and (mode != MAX or padding_idx == NO_PADDING):
        grid = size(offsets, 0), length
        ids, weights = reshape(ids, *grid), None if weights is None else reshape(weights, *grid)
        output = reduce_equal_bags(table, ids, weights, mode, padding_idx)
        counts = op.Expand(ints(length), ints(grid[0]))
        if padding_idx != NO_PADDING:
            counts = op.ReduceSum(cast(op.Not(op.Equal(ids, const(padding_idx))), INT64), [1], keepdims=0)
    elif mode == MAX:
        output = bag_maxima(table, bags)
    else:
        output = bag_sums(table, bags, kept_weights, filler_row(padding_idx))
    if mode == MEAN:
        output = op.Div(output, op.Unsqueeze(cast(op.Max(counts, const(1)), dtype), [1]))

    max_indices = bag_argmaxima(table, bags) if mode == MAX else counts
    if context().device != "cpu":
        # On a GPU, eager gives bag_size the length of offsets, and has no max_indices outside max mode.
        counts = op.Concat(counts, const([0] * include_last_offset), axis=0)
        max_indices = max_indices if mode == MAX else const([])
    index_type = INT32 if indices.dtype == offsets.dtype == INT32 else INT64
    offset2bag, bag_size, max_indices = (
        op.Cast(x, to=index_type) for x in (_bag_of_each_index(bounds, total), counts, max_indices)
    )
    return narrow_to(output, dtype_of(weight)), offset2bag, bag_size, max_indices


@kernel("aten::embedding_bag.padding_idx", family="embedding_bag", fixes=_FIXES, bound=_BOUND, takes_half=True)
def aten_embedding_bag_padding_idx(
    weight: ir.Value,
    indices: ir.Value,
    offsets: ir.Value,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: ir.Value | None,
    include_last_offset: bool,
    padding_idx: int | None,
) -> BagResults:
    """embedding_bag.padding_idx(Tensor weight, Tensor indices, Tensor offsets, bool scale_grad_by_freq,
    int mode, bool sparse, Tensor? per_sample_weights, bool include_last_offset, int? padding_idx)
    -> (Tensor, Tensor, Tensor, Tensor)
    """
    if padding_idx is None:
        padding_idx = NO_PADDING
    elif padding_idx < 0:
        rows = shape_of(weight)[0]
        if not isinstance(rows, int):
            raise RefusedError("padding_idx is negative and weight's length is dynamic", "count it from the start")
        padding_idx += rows
    arguments = scale_grad_by_freq, mode, sparse, per_sample_weights, include_last_offset, padding_idx
    return aten_embedding_bag(weight, indices, offsets, *arguments)
