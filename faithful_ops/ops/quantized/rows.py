"""Reading rows of a table of 8, 4 or 2 bits an item. Only the rows that are read become floats.

A row is its items, the first in the lowest bits of a byte, and then a scale and an offset. Those are float32 in a
table of bytes, and float16 in the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.graph import FLOAT, INT32, const, op, shape_of, typed
from faithful_ops.onnx.sizes import Size, cut, ints, plus, scalar, size
from faithful_ops.onnx.terms import Term, as_term
from faithful_ops.ops.embedding_bag.table import Table
from faithful_ops.ops.quantized.grids import UINT8
from faithful_ops.ops.quantized.storing import stored


def trailing_bytes(bits: int) -> int:
    return 8 if bits == 8 else 4


def _decoded(tail: ir.Value, which: int, bits: int) -> ir.Value:
    """The scale or the offset, from a row's trailing bytes. ONNX has no bit cast, so the exponent is looked up."""
    dtype = np.dtype("f4" if bits == 8 else "f2")
    width, fraction_bits, first = dtype.itemsize, np.finfo(dtype).nmant, which * dtype.itemsize
    byte = [as_term(op.Cast(cut(tail, -1, first + k, first + k + 1), to=FLOAT), FLOAT) for k in range(width)]
    top, in_top = byte[-1] * 256 + byte[-2], 2 ** (fraction_bits - 8 * (width - 2))
    exponent = (top * (1 / in_top)).apply("Floor")
    fraction = top - exponent * in_top
    fraction = (fraction * 256 + byte[1]) * 256 + byte[0] if width == 4 else fraction
    patterns = np.arange(2 ** (8 * width - fraction_bits), dtype=f"u{width}") << fraction_bits
    with np.errstate(invalid="ignore"):
        bases, nexts = patterns.view(dtype).astype("f4"), (patterns + 1).view(dtype).astype("f4")
        steps = np.nan_to_num(nexts - bases)
    base, step = (as_term(op.Gather(const(x, FLOAT), exponent.to(INT32).value), FLOAT) for x in (bases, steps))
    return (base + step * fraction).value


@dataclass(frozen=True)
class PackedTable(Table):
    """Row k has the place k + 1, and place 0 gives zeros. The items of a row come as planes: see `in_order`."""

    bits: int = 8
    factors: tuple[ir.Value, ...] = ()
    """The scales and the offsets, if `weight` holds only the items, after a row of zeros."""

    @classmethod
    def of_weights(cls, tables: Sequence[ir.Value], bits: int) -> "PackedTable":
        """One table with the rows of all, which the file stores in their place. Reading it needs no decoding."""
        width, tail = int(str(shape_of(tables[0])[1])), trailing_bytes(bits)
        whole = op.Concat(*tables, axis=0)
        whole = op.Pad(whole, [1, 0, 0, 0])
        narrow = FLOAT if bits == 8 else ir.DataType.FLOAT16
        numbers = (op.Cast(op.Reshape(_decoded(cut(whole, 1, -tail), k, bits), [-1]), to=narrow) for k in (0, 1))
        items = typed(stored(cut(whole, 1, 0, -tail)), UINT8, [None, width - tail])
        return cls(items, None, bits, tuple(typed(stored(x), narrow) for x in numbers))

    @property
    def compute_type(self) -> ir.DataType:
        return FLOAT

    @property
    def dim(self) -> int:
        width = int(str(shape_of(self.weight)[1]))
        return (width if self.factors else width - trailing_bytes(self.bits)) * 8 // self.bits

    @property
    def height(self) -> ir.Value:
        return scalar(plus(size(self.weight, 0), not self.factors))

    def _parts(self, places: ir.Value) -> tuple[ir.Value, ...]:
        if self.factors:
            flat, shape = op.Reshape(places, [-1]), op.Concat(op.Shape(places), const([1]), axis=0)
            numbers = (op.Cast(op.GatherElements(x, flat), to=FLOAT) for x in self.factors)
            return op.Gather(self.weight, places), *(op.Reshape(x, shape, allowzero=1) for x in numbers)
        places, tail = op.Cast(places, to=INT32), trailing_bytes(self.bits)
        rows = op.Gather(self.weight, op.Max(op.Sub(places, const(1, INT32)), const(0, INT32)))
        is_row = op.Unsqueeze(op.Greater(places, const(0, INT32)), [-1])
        numbers = (op.Where(is_row, _decoded(cut(rows, -1, -tail), k, self.bits), const(0, FLOAT)) for k in (0, 1))
        return cut(rows, -1, 0, -tail), *numbers

    def rows(self, ids: ir.Value, rule: str | None = None) -> ir.Value:
        items, scale, offset = self._parts(ids)
        rest, planes, base = as_term(op.Cast(items, to=FLOAT), FLOAT), list[Term](), 2**self.bits
        for _ in range(8 // self.bits - 1):
            higher = (rest * (1 / base)).apply("Floor")
            planes, rest = [*planes, rest - higher * base], higher
        integers = op.Concat(*(x.value for x in (*planes, rest)), axis=-1) if planes else rest.value
        return op.Add(op.Mul(integers, scale), offset)

    def in_order(self, x: ir.Value, *sizes: Size) -> ir.Value:
        """[*sizes, dim], for rows or their sums.

        `rows` gives each byte's first item, then each one's second, and so on. Putting them in order is slow, so it
        waits until the rows have been added up.
        """
        planes = 8 // self.bits
        if planes > 1:
            x = op.Transpose(op.Reshape(x, [-1, planes, self.dim // planes]), perm=[0, 2, 1])
        return op.Reshape(x, ints(*sizes, self.dim), allowzero=1)
