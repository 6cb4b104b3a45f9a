"""Bags of one length, as a 2-D input gives: a plain Gather and a reduction, with no Loop."""

import onnx_ir as ir

from faithful_ops.onnx.context import target_suffers
from faithful_ops.onnx.control_flow import choose
from faithful_ops.onnx.editing import constant_of
from faithful_ops.onnx.graph import INT32, INT64, cast, const, op, shape_of
from faithful_ops.onnx.patterns import made_by, operand_of
from faithful_ops.onnx.products import chosen_first, product
from faithful_ops.onnx.sizes import Size, ints, reshape, size
from faithful_ops.onnx.target import Fault
from faithful_ops.ops.embedding_bag.bags import MAX, MEAN, NO_PADDING, RUN, Request, divided
from faithful_ops.ops.embedding_bag.maxima import any_nonfinite, dense_maxima

_CONVERSIONS = ("Cast", "CastLike")


def _same_integer(x: ir.Value | None, dim: int | ir.SymbolicDim) -> bool:
    """Whether x is provably `dim`: the constant itself, or a size read from an axis of that name."""
    if (node := made_by(x, "Constant", "Shape", past=(*_CONVERSIONS, "Squeeze"))) is None:
        return False
    if node.op_type == "Constant":
        return (number := constant_of(node.outputs[0], most=1)) is not None and number.item() == dim
    x, axes = node.inputs[0], slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
    return x is not None and x.shape is not None and list(x.shape[axes]) == [dim]


def equal_length(indices: ir.Value, offsets: ir.Value) -> Size | None:
    """The bags' common length, if these are the flat indices and offsets that a 2-D input turns into."""
    grid, count = operand_of(indices, "Reshape"), made_by(offsets, "Range", past=("Cast",))
    if count is None or grid is None or grid.shape is None or len(grid.shape) != 2:
        return None
    (bags, length), (start, end, step) = grid.shape, count.inputs
    if not (_same_integer(start, 0) and _same_integer(step, length)):
        return None
    if shape_of(offsets)[0] != bags and not _is_product(end, bags, length):
        return None
    # Very long bags go the ragged way, which sums in runs.
    return None if isinstance(length, int) and length > RUN else size(grid, 1)


def _is_product(x: ir.Value | None, a: int | ir.SymbolicDim, b: int | ir.SymbolicDim) -> bool:
    node = made_by(x, "Mul", past=_CONVERSIONS)
    return node is not None and any(all(map(_same_integer, node.inputs, dims)) for dims in ((a, b), (b, a)))


def _weighted_sums(rows: ir.Value, factors: ir.Value, slots: Size, dtype: ir.DataType) -> ir.Value:
    """A Mul takes twice a MatMul's time on the CPU, but keeps its accuracy everywhere."""
    if target_suffers(Fault.READING_BACK_WAITS) or (isinstance(slots, int) and slots <= RUN):
        return op.ReduceSum(op.Mul(rows, op.Unsqueeze(factors, [2])), [1], keepdims=0)
    (sums,) = chosen_first(rows, lambda: [product(op.Unsqueeze(factors, [1]), rows, dtype)], dtype)
    return op.Squeeze(sums, [1])


def _sums_without_padding(request: Request, ids: ir.Value, used: ir.Value, weights: ir.Value | None) -> ir.Value:
    table, dtype = request.table, request.table.compute_type

    def cleared(rows: ir.Value) -> ir.Value:
        rows = rows if weights is None else op.Mul(rows, op.Unsqueeze(weights, [2]))
        return op.ReduceSum(op.Where(op.Unsqueeze(used, [2]), rows, const(0, dtype)), [1], keepdims=0)

    if target_suffers(Fault.READING_BACK_WAITS) or (isinstance(request.total, int) and request.total <= RUN):
        return cleared(table.checked_rows(ids))
    # Where is slow, so a padding slot gets a factor of 0 instead. That is wrong only if its row is not finite, which
    # shows in the result. The padding row is the likeliest to hold NaN, so such slots read another.
    height = shape_of(table.weight)[0]
    other = int(request.padding_idx == 0 and isinstance(height, int) and height > 1)
    rows = table.checked_rows(op.Where(used, ids, const(other)))
    factors = cast(used, dtype) if weights is None else op.Where(used, weights, const(0, dtype))
    sums = _weighted_sums(rows, factors, request.total, dtype)
    return choose("bag_nonfinite", any_nonfinite(sums), lambda: cleared(rows), lambda: op.Identity(sums), dtype)


def reduce_equal_bags(request: Request, length: Size) -> ir.Value:
    """For max they must hold no padding."""
    grid = size(request.offsets, 0), length
    results = _of_grid(request, grid)
    if not target_suffers(Fault.GATHER_NEVER_FAILS):
        return results
    return op.Sub(results, op.ReduceSum(request.table.spoilers(reshape(request.ids, *grid)), [1]))


def _of_grid(request: Request, grid: tuple[Size, Size]) -> ir.Value:
    dtype = request.table.compute_type
    # Only a comparison needs int32, which every device has.
    narrow = target_suffers(Fault.READING_BACK_WAITS) and request.padding_idx != NO_PADDING
    index_type = INT32 if narrow else INT64
    ids = reshape(cast(request.ids, index_type), *grid)
    weights = None if request.weights is None else reshape(request.weights, *grid)
    if request.padding_idx != NO_PADDING:
        used = op.Not(op.Equal(ids, const(request.padding_idx, index_type)))
        sums = _sums_without_padding(request, ids, used, weights)
        counts = op.ReduceSum(cast(used, dtype), [1], keepdims=0)
        return divided(sums, counts, dtype) if request.mode == MEAN else sums
    rows = request.table.checked_rows(ids)
    if request.mode == MAX:
        return dense_maxima(rows, dtype)
    sums = (
        op.ReduceSum(rows, [1], keepdims=0) if weights is None else _weighted_sums(rows, weights, request.total, dtype)
    )
    return divided(sums, ints(grid[1]), dtype) if request.mode == MEAN else sums
