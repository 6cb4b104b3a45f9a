"""The bags and the look-ups of quantised tables."""

import functools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from faithful_ops.onnx.checks import nan_unless, require
from faithful_ops.onnx.context import RefusedError
from faithful_ops.onnx.graph import FLOAT, INT64, cast, const, op
from faithful_ops.onnx.sizes import Size, ints, size
from faithful_ops.ops.embedding_bag.bags import NO_PADDING, SUM, Request
from faithful_ops.ops.embedding_bag.scattered import Scattered, needs_scatters
from faithful_ops.ops.embedding_bag.side_by_side import Batch, Member, joined, within
from faithful_ops.ops.embedding_bag.sums import several_bags
from faithful_ops.ops.embedding_bag.table import INDEX_RULE
from faithful_ops.ops.quantized.fake import quantized_kernel
from faithful_ops.ops.quantized.formulas import formula
from faithful_ops.ops.quantized.layers import quantized_op
from faithful_ops.ops.quantized.packed import unpacked
from faithful_ops.ops.quantized.rows import PackedTable, trailing_bytes
from faithful_ops.registry import own_op

_BOUND = "2 u of each item's larger term, and then the bound of a float bag"
_BITS = {"byte": 8, "4bit": 4, "2bit": 2}


def _dim(table: Tensor, bits: int) -> int:
    return (table.shape[1] - trailing_bytes(bits)) * 8 // bits


def _rows(table: Tensor, indices: Tensor, bits: int) -> Tensor:
    """In the default type, which is float64 when `verify` wants the true values."""
    rows, tail = F.embedding(indices, table), trailing_bytes(bits)
    factors = rows[..., -tail:].clone(memory_format=torch.contiguous_format).flatten()
    factors = factors.view(torch.float32 if bits == 8 else torch.float16).view(*indices.shape, 2)
    scale, offset = factors.to(torch.get_default_dtype()).split(1, -1)
    integers = (rows[..., :-tail, None] >> torch.arange(0, 8, bits, dtype=torch.uint8)) & (2**bits - 1)
    return integers.flatten(-2) * scale + offset


@own_op("packed_rows(Tensor table, Tensor indices, int bits) -> Tensor", eager=_rows)
def _traced_rows(table: Tensor, indices: Tensor, bits: int) -> Tensor:
    return table.new_empty((*indices.shape, _dim(table, bits)), dtype=torch.float32)


def _bag(bits: int, table: Tensor, indices: Tensor, offsets: Tensor, weights: Any, last: int, mapping: Any) -> Tensor:
    if mapping is not None and mapping.tolist() != [0]:
        indices = mapping[indices]
    rows = _rows(table, indices.clamp(min=0), bits).where((indices >= 0).unsqueeze(1), 0)
    rows = rows if weights is None else rows * weights.unsqueeze(1)
    sums = F.embedding_bag(torch.arange(len(rows)), rows, offsets.long(), mode="sum")
    return sums[:-1].clone() if last else sums


@own_op(
    "packed_bags(Tensor[] tables, Tensor[] indices, Tensor[] offsets, Tensor?[] weights, int[] lasts, "
    "Tensor?[] mappings, int bits, bool are_weights) -> Tensor[]",
    eager=lambda *args: list(map(functools.partial(_bag, args[6]), *args[:6])),
)
def _traced_bags(
    tables: list[Tensor], _: Any, offsets: list[Tensor], __: Any, lasts: list[int], *rest: Any
) -> list[Tensor]:
    """There is one table, or they `are_weights` of one width. A mapping gives each index its row, or -1."""
    calls = zip(tables, offsets, lasts, strict=True)
    return [x.new_empty((o.shape[0] - last, _dim(x, rest[1])), dtype=torch.float32) for x, o, last in calls]


def _places(ids: ir.Value, height: Size, first: int, mapping: ir.Value | None) -> tuple[ir.Value, list[Any]]:
    """The indices' places, if the first row has the place `first`. And pairs that are equal where an index is good."""
    ids = cast(ids, INT64)
    if mapping is None:
        return op.Add(good := within(ids, height), const(first)), [(ids, good)]
    count, mapping = size(mapping, 0), cast(mapping, INT64)
    rows = op.Gather(mapping, good := within(ids, count))
    if not isinstance(count, int) or count == 1:
        # The mapping [0] stands for none.
        is_none = op.And(op.Equal(ints(count), const(1)), op.Equal(op.Gather(mapping, [0]), const(0)))
        rows, good = op.Where(is_none, inside := within(ids, height), rows), op.Where(is_none, inside, good)
    row = within(rows, height, least=-1)
    return op.Where(op.Less(row, const(0)), const(0), op.Add(row, const(first))), [(ids, good), (rows, row)]


def _spoilers(pairs: Sequence[Any]) -> ir.Value:
    return nan_unless(functools.reduce(op.And, (op.Equal(*pair) for pair in pairs)), FLOAT)


def _checked(pairs: Sequence[Any]) -> ir.Value:
    return require(op.Equal(*map(joined, zip(*pairs, strict=True))), INDEX_RULE)


@quantized_kernel("faithful_ops::packed_rows", bound="2 u of each item's larger term")
def packed_rows(table: ir.Value, indices: ir.Value, bits: int) -> ir.Value:
    """packed_rows(Tensor table, Tensor indices, int bits) -> Tensor"""
    source, (places, pairs) = PackedTable(table, bits=bits), _places(op.Reshape(indices, [-1]), size(table, 0), 1, None)
    if needs_scatters():
        rows = op.Sub(source.rows(places), op.Unsqueeze(_spoilers(pairs), [1]))
    else:
        rows = source.rows(op.Add(places, _checked(pairs)))
    return source.in_order(rows, op.Shape(indices))


def _by_scatters(source: PackedTable, call: Member, places: ir.Value, spoilers: ir.Value) -> ir.Value:
    weights, total = op.Sub(call.weights or const(1, FLOAT), spoilers), size(call.ids, 0)
    request = Request(source, places, call.offsets, weights, SUM, NO_PADDING, call.include_last_offset, total)
    scattered = Scattered(request)
    sums = op.Expand(const(0, FLOAT), ints(scattered.count, source.dim)) if total == 0 else scattered.sums()
    return source.in_order(sums if total == 0 else scattered.spoiled(sums), scattered.count)


@quantized_kernel("faithful_ops::packed_bags", bound=_BOUND)
def packed_bags(
    tables: Sequence[ir.Value],
    indices: Sequence[ir.Value],
    offsets: Sequence[ir.Value],
    weights: Sequence[ir.Value | None],
    lasts: Sequence[int],
    mappings: Sequence[ir.Value | None],
    bits: int,
    are_weights: bool,
) -> list[ir.Value]:
    """packed_bags(Tensor[] tables, Tensor[] indices, Tensor[] offsets, Tensor?[] weights, ...) -> Tensor[]"""
    source = PackedTable.of_weights(tables, bits) if are_weights else PackedTable(tables[0], bits=bits)
    members, places, pairs, first = list(map(Member, indices, offsets, weights, map(bool, lasts))), [], [], 1
    for table, ids, mapping in zip(tables, indices, mappings, strict=True):
        own, checks = _places(ids, height := size(table, 0), first, mapping)
        places.append(own)
        pairs += checks
        first += height if isinstance(height, int) else 0
    if needs_scatters():
        return [_by_scatters(source, members[0], places[0], _spoilers(pairs))]
    batch = Batch(members, FLOAT)
    bags, slots = batch.bags(_checked(pairs)), op.Concat(const([0]), *places, axis=0)
    sums = several_bags(batch.gathered(source.dim, slots, source.rows, bags, batch.weights()), bags)
    return batch.by_table(source.in_order(sums, op.Shape(batch.offsets)))


def _table(weight: Any, bits: int) -> Tensor:
    if not isinstance(weight, Tensor) and (own := unpacked(weight).bits) != bits:
        refusal = RefusedError(f"it reads {bits} bits an item, and its table has {own}", "set the layer's `dtype`")
        raise refusal.at("a quantised embedding", None)
    table = weight if isinstance(weight, Tensor) else unpacked(weight).tensors["table"]
    if (
        table.dtype != torch.uint8
        or table.ndim != 2
        or int(table.shape[1]) <= trailing_bytes(bits)
        or not table.shape[0]
    ):
        refusal = RefusedError(
            "its table is not packed, or is empty", "make it with the `prepack` op of the same width"
        )
        raise refusal.at("a quantised embedding", None)
    return table


def _look_up(bits: int, weight: Any, indices: Tensor, pruned_weights: bool = False) -> Tensor:
    return torch.ops.faithful_ops.packed_rows(_table(weight, bits), indices, bits)


def _summed(
    bits: int,
    weight: Any,
    indices: Tensor,
    offsets: Tensor | None = None,
    scale_grad_by_freq: bool = False,
    mode: int = SUM,
    pruned_weights: bool = False,
    per_sample_weights: Tensor | None = None,
    compressed_indices_mapping: Tensor | None = None,
    include_last_offset: bool = False,
) -> Tensor:
    """Eager sums, whatever the mode."""
    if (indices.ndim, offsets is None) not in ((1, False), (2, True)) or indices.is_floating_point():
        refusal = RefusedError("its indices do not fit its offsets", "give 1-D integers and offsets, or 2-D integers")
        raise refusal.at("a quantised embedding bag", None)
    if offsets is None:
        indices, offsets = indices.flatten(), torch.arange(indices.shape[0]) * indices.shape[1]
    weights = None if per_sample_weights is None else per_sample_weights.flatten().to(torch.get_default_dtype())
    mapping = compressed_indices_mapping if pruned_weights else None
    call = _table(weight, bits), indices, offsets, weights, int(include_last_offset), mapping
    return torch.ops.faithful_ops.packed_bags(*([x] for x in call), bits, False)[0]


# It is the one of these ops that torch can trace by itself.
formula("quantized::embedding_bag_byte_rowwise_offsets", bound=_BOUND)(functools.partial(_summed, 8))
for _name, _bits in _BITS.items():
    quantized_op(f"embedding_bag_{_name}_rowwise_offsets")(functools.partial(_summed, _bits))
    if _bits > 2:
        quantized_op(f"embedding_bag_{_name}")(functools.partial(_summed, _bits))
        quantized_op(f"embedding_{_name}")(functools.partial(_look_up, _bits))
