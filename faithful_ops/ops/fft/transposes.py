"""The moves between a tensor and the columns of a matrix.

Two kinds of Transpose are fast, that of a matrix and that of long runs of numbers, so only those are used.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.graph import op
from faithful_ops.onnx.sizes import Size, count_of, reshape
from faithful_ops.ops.fft.parts import Finish, Parts
from faithful_ops.ops.fft.stages import Spectrum, reshaped


def columns_of_pieces(x: ir.Value, numbers: int) -> ir.Value:
    """From [pieces, rows, numbers of a piece] to [numbers, rows]."""
    return op.Reshape(op.Transpose(x, perm=[0, 2, 1]), [numbers, -1])


@dataclass(frozen=True)
class Line:
    """The input or the result of one transform. A tensor of them has the shape [outer, length, inner]."""

    length: int
    is_complex: bool
    in_pieces: bool = False
    """The tensor has the shape [pieces, outer, numbers of a piece] instead. See `plan.piece_for`."""

    @property
    def pair(self) -> list[int]:
        return [2] * self.is_complex

    @property
    def numbers(self) -> int:
        return self.length * (1 + self.is_complex)

    def finished(self, finish: Finish | None) -> "Line":
        return Line(self.length, False) if finish else self

    def spectrum(self, held: Parts, outer: Size, inner: Size) -> Spectrum:
        """The columns of a complex tensor."""
        if len(held) == 1:
            z = Spectrum((self.to_columns(held[0], outer, inner),), np.arange(self.numbers).reshape(-1, 2))
        else:
            re, im = (replace(self, is_complex=False).to_columns(x, outer, inner) for x in held)
            z = Spectrum.apart((re, im), self.length)
        return replace(z, single=outer == inner == 1)

    def results(self, z: Spectrum, finish: Finish | None, outer: Size, inner: Size) -> Parts:
        """The tensors that the columns of a spectrum give. They still need their shape."""
        z = replace(z, single=outer == inner == 1)
        if finish is None:
            columns = [z.stacked()]
        elif isinstance(outer, int) and isinstance(inner, int) and not z.single:
            columns = finish(*z.parts())
        else:
            # Beside a scalar, a last axis of 1 would be worked through one item at a time.
            columns = finish(*reshaped(z.parts(), -1))
            columns = columns if z.single else [op.Reshape(x, [self.length, -1]) for x in columns]
        return [self.finished(finish).from_columns(x, outer, inner) for x in columns]

    def to_columns(self, x: ir.Value, outer: Size, inner: Size) -> ir.Value:
        """As [(index, part), (outer, inner)]."""
        if self.in_pieces:
            return columns_of_pieces(x, self.numbers)
        if inner == 1 and outer != 1:
            is_matrix = x.shape is not None and len(x.shape) == 2 and x.shape[1] == self.numbers
            return op.Transpose(x if is_matrix else op.Reshape(x, [-1, self.numbers]), perm=[1, 0])
        if outer != 1:
            x = op.Transpose(reshape(x, outer, self.length, count_of([inner, *self.pair])), perm=[1, 0, 2])
        if self.is_complex and inner != 1:
            x = op.Transpose(op.Reshape(x, [self.length, -1, 2]), perm=[0, 2, 1])
        return op.Reshape(x, [self.numbers, -1])

    def from_columns(self, x: ir.Value, outer: Size, inner: Size) -> ir.Value:
        """The way back. The result has the right order, but still needs its shape."""
        if inner == 1:
            return x if outer == 1 else op.Transpose(x, perm=[1, 0])
        if self.is_complex:
            x = op.Transpose(op.Reshape(x, [self.length, 2, -1]), perm=[0, 2, 1])
        if outer == 1:
            return x
        return op.Transpose(reshape(x, self.length, outer, count_of([inner, *self.pair])), perm=[1, 0, 2])
