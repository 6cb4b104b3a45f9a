"""Bags of one length, as a 2-D input gives: a plain Gather and a reduction, with no Loop."""

import onnx_ir as ir

from faithful_ops.ops.building.graph import Size, cast, const, op, shape_of, size
from faithful_ops.ops.embedding_bag.reduce import MAX, NO_PADDING, RUN, filler_row, masked_sum, row_maxima
from faithful_ops.ops.embedding_bag.table import Table


def _same_integer(x: ir.Value | None, dim: int | ir.SymbolicDim) -> bool:
    """Whether x is provably `dim`: the constant itself, or a size read from an axis of that name."""
    while x is not None and (node := x.producer()) is not None:
        if node.op_type == "Constant":
            return bool((tensor := ir.convenience.get_const_tensor(x)) and tensor.numpy().item() == dim)
        x = node.inputs[0]
        if node.op_type == "Shape":
            axes = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
            return x is not None and x.shape is not None and list(x.shape[axes]) == [dim]
        if node.op_type not in ("Cast", "CastLike", "Squeeze"):
            break
    return False


def equal_length(indices: ir.Value, offsets: ir.Value) -> Size | None:
    """The bags' common length, if these are the flat indices and offsets that a 2-D input turns into."""
    flatten, count = indices.producer(), offsets.producer()
    if count is not None and count.op_type == "Cast" and count.inputs[0] is not None:
        count = count.inputs[0].producer()
    if flatten is None or count is None or (flatten.op_type, count.op_type) != ("Reshape", "Range"):
        return None
    grid, (start, end, step) = flatten.inputs[0], count.inputs
    if grid is None or grid.shape is None or len(grid.shape) != 2:
        return None
    bags, length = grid.shape
    if not (_same_integer(start, 0) and _same_integer(step, length)):
        return None
    if shape_of(offsets)[0] != bags and not _is_product(end, bags, length):
        return None
    # Very long bags go the ragged way, which sums in runs.
    return None if isinstance(length, int) and length > RUN else size(grid, 1)


def _is_product(x: ir.Value | None, a: int | ir.SymbolicDim, b: int | ir.SymbolicDim) -> bool:
    while x is not None and (node := x.producer()) is not None and node.op_type in ("Cast", "CastLike", "Mul"):
        if node.op_type == "Mul":
            return any(all(map(_same_integer, node.inputs, dims)) for dims in ((a, b), (b, a)))
        x = node.inputs[0]
    return False


def reduce_equal_bags(table: Table, ids: ir.Value, weights: ir.Value | None, mode: int, padding_idx: int) -> ir.Value:
    """Reduce ids of shape [bags, length]. For max they hold no padding."""
    dtype = table.compute_type
    if mode == MAX:
        return row_maxima("bag_max_rows", table.rows(ids), dtype)
    if padding_idx == NO_PADDING:
        if weights is None:
            return op.ReduceSum(table.rows(ids), [1], keepdims=0)
        return op.Squeeze(op.MatMul(op.Unsqueeze(weights, [1]), table.rows(ids)), [1])
    used, filler = op.Not(op.Equal(ids, const(padding_idx))), filler_row(padding_idx)
    scale = cast(used, dtype) if weights is None else op.Where(used, weights, const(0, dtype))
    return masked_sum("bag_sum_rows", table, op.Where(used, ids, const(filler)), used, scale, filler)
