"""The ATen spellings of embedding_bag: their arguments, checks and four results."""

import onnx_ir as ir

from faithful_ops.onnx.context import RefusedError, context
from faithful_ops.onnx.graph import INT32, INT64, cast, const, dtype_of, narrow_to, op, rank_of, shape_of, typed
from faithful_ops.onnx.sizes import ints, size
from faithful_ops.ops.elementwise.promotion import follows_gpu_eager
from faithful_ops.ops.embedding_bag.bad_indices import has_bad_index, spoiled_if
from faithful_ops.ops.embedding_bag.bags import MAX, MEAN, NO_PADDING, SUM, Request
from faithful_ops.ops.embedding_bag.equal_lengths import equal_length, reduce_equal_bags
from faithful_ops.ops.embedding_bag.maxima import bag_maxima
from faithful_ops.ops.embedding_bag.scattered import Scattered, needs_scatters
from faithful_ops.ops.embedding_bag.sums import bag_sums
from faithful_ops.ops.embedding_bag.table import Table, table_for
from faithful_ops.ops.embedding_bag.tiles import gather
from faithful_ops.ops.entries import shorthand
from faithful_ops.registry import kernel

BagResults = tuple[ir.Value, ir.Value, ir.Value, ir.Value]

_FIXES = "a Loop over bags, tens of times slower; int32 does not load; float64 loses bits; results 2 to 4 are filler"
_BOUND = "max is exact; sum and mean are within (min(L, 256) + L / 256 + 1) u of the sum of magnitudes"
_bag_kernel = shorthand(kernel, family="embedding_bag", fixes=_FIXES, bound=_BOUND, takes_half=True)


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


def _reduced(request: Request, indices: ir.Value) -> ir.Value:
    """The first result, by the form that suits the bags and the target."""
    may_be_equal = not request.include_last_offset and (request.mode != MAX or request.padding_idx == NO_PADDING)
    if may_be_equal and (length := equal_length(indices, request.offsets)) is not None:
        return reduce_equal_bags(request, length)
    if needs_scatters():
        scattered = Scattered(request)
        if request.total == 0:  # Not every runtime loads a scatter of nothing.
            return op.Expand(const(0, request.table.compute_type), ints(scattered.count, request.dim))
        return scattered.spoiled(scattered.maxima(0)[0] if request.mode == MAX else scattered.sums())
    gathered = gather(request, str(indices.name))
    if request.mode == MAX:
        return spoiled_if(has_bad_index(request, gathered), request, bag_maxima(gathered))
    return bag_sums(request, gathered)


def _other_results(request: Request) -> tuple[ir.Value, ir.Value, ir.Value]:
    """offset2bag, bag_size and max_indices. The nodes of those that the model does not read are removed later."""
    if context().traced and not set(context().results_read) - {0}:  # Building them would take longer than the rest.
        return request.ids, request.ids, request.ids
    scattered = Scattered(request)
    offset2bag, counts, on_gpu = scattered.offset2bag, scattered.counts(), context().device != "cpu"
    if request.include_last_offset:
        # Eager counts the indices after the last offset into the last bag.
        offset2bag = op.Min(offset2bag, op.Cast(op.Sub(ints(scattered.count), const([1])), to=INT32))
    # On a GPU, eager gives bag_size the length of offsets, and has no max_indices outside max mode.
    bag_size = op.Concat(counts, const([0], INT32), axis=0) if on_gpu and request.include_last_offset else counts
    if request.mode != MAX:
        return offset2bag, bag_size, const([]) if on_gpu else counts
    of_empty = -1 if on_gpu or follows_gpu_eager() else 0
    return offset2bag, bag_size, scattered.maxima(of_empty)[1]


@_bag_kernel("embedding_bag _embedding_bag _embedding_bag_forward_only")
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
        table = Table(typed(op.Expand(const(0, table.compute_type), ints(1, size(weight, 1))), table.compute_type))
    total = size(indices, 0) if rank_of(indices) == 1 else ints(op.Size(indices))
    ids = indices if rank_of(indices) == 1 else op.Reshape(indices, [-1])
    weights = None if per_sample_weights is None else cast(per_sample_weights, table.compute_type)
    request = Request(table, ids, offsets, weights, mode, padding_idx, include_last_offset, total)
    index_type = INT32 if indices.dtype == offsets.dtype == INT32 else INT64
    offset2bag, bag_size, max_indices = (op.Cast(x, to=index_type) for x in _other_results(request))
    return narrow_to(_reduced(request, indices), dtype_of(weight)), offset2bag, bag_size, max_indices


@_bag_kernel("embedding_bag.padding_idx")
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
