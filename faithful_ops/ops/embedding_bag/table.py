"""Reading rows of an embedding table, with max_norm applied to just those rows."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from faithful_ops.onnx.checks import nan_unless
from faithful_ops.onnx.context import target_may_meet, target_suffers
from faithful_ops.onnx.graph import INT64, cast, const, dtype_of, narrow_to, node_of, op, opmath
from faithful_ops.onnx.patterns import sources
from faithful_ops.onnx.sizes import Size, scalar, size
from faithful_ops.onnx.target import Fault
from faithful_ops.registry import kernel

INDEX_RULE = "embedding_bag: indices must not be negative, nor past the end of the table"
_PAST_ANY_TABLE = 2**62 + 2**31 - 1
"""Its low 32 bits are past any table too, for a runtime that reads no others."""


def without_negatives(ids: ir.Value) -> ir.Value:
    ids = cast(ids, INT64)
    return op.Where(op.Less(ids, const(0)), const(_PAST_ANY_TABLE), ids)


def checking(rows: ir.Value) -> ir.Value:
    """Name the Gather that gives these rows, so that the runtime's error for a bad index says what is wrong."""
    node_of(rows).name = INDEX_RULE
    return rows


@dataclass(frozen=True)
class Table:
    weight: ir.Value
    renorm: tuple[float, float] | None = None
    """The max_norm and norm_type that each row read must go through."""

    @property
    def compute_type(self) -> ir.DataType:
        return opmath(dtype_of(self.weight))

    @property
    def dim(self) -> Size:
        return size(self.weight, 1)

    @property
    def height(self) -> ir.Value:
        return scalar(size(self.weight, 0))

    def spoilers(self, ids: ir.Value) -> ir.Value:
        """For each index, 0 if it is in the table and NaN if not. A GPU's Gather gives some row in either case."""
        ids = cast(ids, INT64)
        return nan_unless(op.And(op.GreaterOrEqual(ids, const(0)), op.Less(ids, self.height)), self.compute_type)

    def checked_rows(self, ids: ir.Value) -> ir.Value:
        """Gather refuses an index past the table, but would count a negative one from the end."""
        if target_suffers(Fault.GATHER_NEVER_FAILS) and not target_may_meet(Fault.GATHER_NEVER_FAILS):
            return self.rows(ids)
        return self.rows(without_negatives(ids), INDEX_RULE)

    def rows(self, ids: ir.Value, rule: str | None = None) -> ir.Value:
        """The rows at `ids`, in `compute_type`. `rule` names the Gather, and so shows in the runtime's error."""
        stored = dtype_of(self.weight)
        rows = op.Gather(self.weight, ids)
        rows.producer().name = rule or rows.producer().name
        if stored != self.compute_type:
            rows = cast(rows, self.compute_type)
        return rows if self.renorm is None else _limit_norm(rows, *self.renorm, stored)


def _row_norm(rows: ir.Value, p: float, dtype: ir.DataType) -> ir.Value:
    if p == 2:
        return op.Sqrt(op.ReduceSum(op.Mul(rows, rows), [-1]))
    magnitude = op.Abs(rows)
    if math.isinf(p):
        return (op.ReduceMax if p > 0 else op.ReduceMin)(magnitude, [-1])
    if p == 0:
        return op.ReduceSum(op.Sign(magnitude), [-1])
    return op.Pow(op.ReduceSum(op.Pow(magnitude, const(p, dtype)), [-1]), const(1 / p, dtype))


def _limit_norm(rows: ir.Value, max_norm: float, p: float, stored: ir.DataType) -> ir.Value:
    dtype = opmath(stored)

    def as_stored(x: ir.Value) -> ir.Value:
        """Eager holds the norm and the scaled row in the table's own type."""
        return x if dtype == stored else cast(cast(x, stored), dtype)

    norm, limit = as_stored(_row_norm(rows, p, dtype)), const(max_norm, dtype)
    shrink = op.Div(limit, op.Add(norm, const(1e-7, dtype)))
    return as_stored(op.Mul(rows, op.Where(op.Greater(norm, limit), shrink, const(1, dtype))))


def _undetached(x: ir.Value) -> ir.Value:
    return sources(x, ("Identity",))[-1]


def table_for(weight: ir.Value, indices: ir.Value) -> Table:
    """Look through an `embedding_renorm` of these same indices, so that the table is never copied."""
    source, renormed, rule = _undetached(weight).meta.get("renorm", (weight, None, None))
    if renormed is not indices:
        return Table(weight)
    # A layer that is called again renorms a renormed table. Once is enough for the rows read here.
    while "renorm" in source.meta and source.meta["renorm"][2] == rule:
        source = source.meta["renorm"][0]
    return Table(source, rule)


@kernel(
    "aten::embedding_renorm",
    family="embedding_bag",
    fixes="max_norm copies the whole table on every run, and does not load for int32 indices or half types",
    bound="(dim / 2 + 4) u, relative, for each row",
    takes_half=True,
)
def aten_embedding_renorm(self: ir.Value, indices: ir.Value, max_norm: float, norm_type: float) -> ir.Value:
    """embedding_renorm(Tensor self, Tensor indices, float max_norm, float norm_type) -> Tensor"""
    ids = op.Reshape(cast(indices, INT64), [-1])
    rows = narrow_to(Table(self, (max_norm, norm_type)).rows(ids), dtype_of(self))
    # Duplicate ids write the same row, so their order does not matter.
    result = op.ScatterND(self, op.Unsqueeze(ids, [1]), rows)
    result.meta["renorm"] = (_undetached(self), indices, (max_norm, norm_type))
    return result
