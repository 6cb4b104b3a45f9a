"""The steps that a transform is made of. Each works down the columns of a [rows, columns] matrix.

With the batch innermost, every stage is one batched MatMul, and no data moves between stages.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.context import target_suffers
from faithful_ops.onnx.graph import DOUBLE, INT32, const, op
from faithful_ops.onnx.products import product
from faithful_ops.onnx.target import Fault
from faithful_ops.ops.fft.parts import multiplied

Pair = tuple[ir.Value, ir.Value]
"""The real and imaginary parts of a matrix."""


def run_stages(x: ir.Value, stages: Sequence[np.ndarray], dtype: ir.DataType) -> ir.Value:
    return _multiply(x, [(const(stage, dtype), stage.shape[0], stage.shape[2]) for stage in stages], dtype)


def run_backwards(x: ir.Value, stages: Sequence[np.ndarray], weights: np.ndarray, dtype: ir.DataType) -> ir.Value:
    """The stages, transposed and in reverse order, on x's rows times `weights`.

    The matrices are turned round when the file is loaded, so a transform and its inverse store them once.
    """
    matrices = [const(stage, dtype) for stage in stages]
    matrices[-1] = op.Mul(matrices[-1], const(weights, dtype))
    turned = [(op.Transpose(m, perm=[0, 2, 1]), *stage.shape[:2]) for m, stage in zip(matrices, stages, strict=True)]
    return _multiply(x, turned[::-1], dtype)


def _multiply(x: ir.Value, stacks: Sequence[tuple[ir.Value, int, int]], dtype: ir.DataType) -> ir.Value:
    """Each stack of matrices comes with their count, and the columns of each."""
    for stage, (matrices, count, columns) in enumerate(stacks):
        x = op.Reshape(x, [count, columns, -1])
        if dtype == DOUBLE and stage == 0 and target_suffers(Fault.FUSES_FLOAT64_TRANSPOSE):
            x = op.Sum(x)  # This does nothing, but it keeps the Transpose before it away from the MatMul.
        x = product(matrices, x, dtype, mind_infinities=False)
    return x


def pick_rows(x: ir.Value, rows: np.ndarray) -> ir.Value:
    return op.Gather(x, const(rows, INT32))


def times(z: Pair, w: np.ndarray, dtype: ir.DataType) -> Pair:
    re, im = multiplied(list(z), [const(w.real, dtype), const(w.imag, dtype)])
    return re, im


def swap(z: Pair) -> Pair:
    """Swapping the parts before and after a transform inverts it, with the same constants."""
    return z[1], z[0]


def reshaped(z: Pair, *shape: int) -> Pair:
    return op.Reshape(z[0], shape), op.Reshape(z[1], shape)


@dataclass(frozen=True)
class Spectrum:
    """Complex columns. Their rows lie as the last step left them, so that the next can pick them in one go."""

    held: tuple[ir.Value, ...]
    """One matrix, or a pair."""
    index: np.ndarray
    """[bins, 2]: the rows of each bin's real and imaginary parts, counting on through a pair."""
    single: bool = False
    """There is just one column. GatherElements then picks rows four times as fast as Gather."""

    @classmethod
    def apart(cls, z: Pair, bins: int) -> "Spectrum":
        return cls(z, np.arange(2 * bins).reshape(2, bins).T)

    def pick(self, rows: np.ndarray) -> ir.Value:
        """These rows, as `index` numbers them."""
        held = [op.Reshape(x, [-1]) for x in self.held] if self.single else self.held
        matrix = op.Concat(*held, axis=0) if len(held) == 2 else held[0]
        if self.single:
            return op.Reshape(op.GatherElements(matrix, const(rows.ravel(), INT32)), [-1, 1])
        return pick_rows(matrix, rows.ravel())

    def parts(self) -> Pair:
        if len(self.held) == 2:
            return self.held[0], self.held[1]
        return self.pick(self.index[:, 0]), self.pick(self.index[:, 1])

    def stacked(self) -> ir.Value:
        """As [(bin, part), columns]."""
        if len(self.held) == 2:
            bins = len(self.index)
            return op.Reshape(op.Concat(*reshaped(self.parts(), bins, 1, -1), axis=1), [2 * bins, -1])
        return self.pick(self.index)
