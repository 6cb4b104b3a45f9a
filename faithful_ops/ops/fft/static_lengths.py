"""A transform of a static length along one axis of a tensor.

A complex tensor that is not held in parts has a last axis of 2, which `sizes` and `axis` do not count.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.context import RefusedError
from faithful_ops.onnx.control_flow import Way, choose_all
from faithful_ops.onnx.graph import DOUBLE, FLOAT, INT32, INT64, const, op
from faithful_ops.onnx.products import chosen_first, product, redone_if_rounded
from faithful_ops.onnx.sizes import Size, count_of, cut, ints, pad_end, plus, reshape
from faithful_ops.ops.fft.blocks import for_each, steps_to, whole_or_in_blocks
from faithful_ops.ops.fft.columns import complex_columns, inverse_real_columns, real_columns
from faithful_ops.ops.fft.few_rows import few_signals, few_spectra, layer_free_product, most_rows, picked
from faithful_ops.ops.fft.matrices import roots
from faithful_ops.ops.fft.parts import Finish, Parts, packed
from faithful_ops.ops.fft.plan import LARGEST_LENGTH, block_size, piece_for
from faithful_ops.ops.fft.transposes import Line

# Along the last axis, up to this many numbers take one product, which needs no Transpose.
DIRECT = 128


def check_length(n: int) -> None:
    if n > LARGEST_LENGTH:
        raise RefusedError(
            f"the transform length is {n}, past the limit of {LARGEST_LENGTH}",
            'make that axis dynamic, or pass skip=["fft"]',
        )


def scale_for(n: int, normalization: int) -> float:
    """ATen's normalization: 0 is none, 1 is 1 / sqrt(n), 2 is 1 / n."""
    return (1.0, 1 / math.sqrt(n), 1 / n)[normalization]


@dataclass(frozen=True)
class Transform:
    """A real input may be shorter than n, and zeros then follow it. A spectrum shorter than n is the first half."""

    n: int
    given: Line
    made: Line
    scale: float
    forward: bool

    def by_columns(self, held: Parts, outer: Size, inner: Size, finish: Finish | None, dtype: ir.DataType) -> Parts:
        n, given, made = self.n, self.given, self.made
        if not made.is_complex:
            x = inverse_real_columns(given.spectrum(held, outer, inner), n, self.scale, dtype)
            return [made.from_columns(x, outer, inner)]
        if given.is_complex:
            z = complex_columns(given.spectrum(held, outer, inner), n, self.scale, self.forward, dtype)
        else:
            x = given.to_columns(held[0], outer, inner)
            z = real_columns(x, n, self.scale, dtype, made.length < n, given.length)
        return made.results(z, finish, outer, inner)

    def matrix(self) -> np.ndarray:
        """[numbers given, numbers made]"""
        j, k = np.arange(self.given.length)[:, None], np.arange(self.made.length)
        w = roots(j * k if self.forward else -j * k, self.n) * self.scale
        if not self.made.is_complex:
            w *= np.where(2 * j % self.n == 0, 1, 2)  # A bin also stands for its mirror image.
        w = np.stack([w, 1j * w], 1).reshape(-1, len(k)) if self.given.is_complex else w
        return np.stack([w.real, w.imag], -1).reshape(len(w), -1) if self.made.is_complex else w.real


def _directly(held: Parts, count: Size, transform: Transform, finish: Finish | None, dtype: ir.DataType) -> Parts:
    """One product, along the last axis, for `count` rows."""
    matrix, pieces, rows = transform.matrix(), [], []
    for part, x in enumerate(held):
        own = np.arange(part, len(matrix), len(held))
        flat = op.Reshape(x, [-1, len(own)])
        # An inverse real transform ignores the imaginary parts of the DC and Nyquist bins, so it must not read them.
        for start, end in np.flatnonzero(np.diff(np.r_[0, matrix[own].any(1), 0])).reshape(-1, 2).tolist():
            pieces.append(flat if end - start == len(own) else cut(flat, 1, start, end))
            rows += own[start:end].tolist()
    flat = op.Concat(*pieces, axis=1) if len(pieces) > 1 else pieces[0]
    factors = [matrix[rows, ::2], matrix[rows, 1::2]] if finish else [matrix[rows]]
    matrices = [const(factor, dtype) for factor in factors]

    def products() -> Parts:
        return [product(flat, matrix, dtype, layer_free_product, mind_infinities=False) for matrix in matrices]

    is_small = isinstance(count, int) and count <= block_size(transform.n)
    results = redone_if_rounded(products, dtype) if is_small else chosen_first(flat, products, dtype)
    return finish(*results) if finish else results


def _whole_lines(held: Parts, axis: int, transform: Transform) -> tuple[ir.Value, Line]:
    given = transform.given
    return pad_end(packed(held), axis, transform.n - given.length), replace(given, length=transform.n)


def _fixed_rows(held: Parts, axis: int, rows: int, transform: Transform, finish: Finish | None) -> Parts:
    """In float32: with no If to pay for, a probe costs less than float64 does."""
    if not transform.made.is_complex:
        return [few_signals(held, transform.n, transform.scale, rows, FLOAT)]
    (x, line), bins = _whole_lines(held, axis, transform), transform.made.length
    (z,), places, numbers = few_spectra(x, line, bins, transform.scale, transform.forward, None, FLOAT)
    z = op.Reshape(z, [numbers] if rows == 1 else [rows, numbers])
    return finish(*(picked(z, part, rows) for part in places.T)) if finish else [picked(z, places, rows)]


def _few_rows(held: Parts, axis: int, rows: Size, most: int, transform: Transform, finish: Finish | None) -> Parts:
    if not transform.made.is_complex:
        return [few_signals(held, transform.n, transform.scale, rows, DOUBLE)]
    (x, line), bins = _whole_lines(held, axis, transform), transform.made.length
    results, places, numbers = few_spectra(x, line, bins, transform.scale, transform.forward, finish, DOUBLE)
    index = op.Slice(const(np.tile(places.ravel(), (most, 1)), INT32), [0], ints(rows))
    return [op.GatherElements(op.Reshape(z, [-1, numbers]), index, axis=1) for z in results]


def along_axis(
    held: Parts, sizes: Sequence[Size], axis: int, transform: Transform, finish: Finish | None, dtype: ir.DataType
) -> Parts:
    given, made = transform.given, transform.made.finished(finish)
    item = [made.length, *sizes[axis + 1 :], *made.pair]
    outer, inner = count_of(sizes[:axis]), count_of(sizes[axis + 1 :])

    def run(held: Sequence[ir.Value], outer: Size, in_pieces: bool = False) -> Parts:
        own = replace(transform, given=replace(given, in_pieces=in_pieces))
        return own.by_columns(list(held), outer, inner, finish, dtype)

    is_complex = given.is_complex and transform.made.is_complex
    if axis == len(sizes) - 1 and transform.n * (1 + is_complex) <= DIRECT:
        return [reshape(x, *sizes[:axis], *item) for x in _directly(held, outer, transform, finish, dtype)]
    if not isinstance(inner, int) or not inner:
        return [reshape(x, *sizes[:axis], *item) for x in chosen_first(held[0], lambda: run(held, outer), dtype)]
    block, width = -(-block_size(transform.n) // inner), given.numbers * inner // len(held)
    shape, piece = [block, made.numbers * inner], piece_for(width, block) if inner == 1 else width
    pieces, has_full_blocks = width // piece, isinstance(outer, int) and outer % block == 0

    def step(*held: ir.Value) -> Parts:
        # A Reshape at the end of a body is a copy.
        return [x if inner == 1 < block else op.Reshape(x, shape) for x in run(held, block, pieces > 1)]

    def as_items(results: Parts) -> Parts:
        return [op.Reshape(x, ints(-1, *item)) for x in results]

    def in_blocks() -> Parts:
        if has_full_blocks and pieces == 1:
            return for_each([op.Reshape(x, [-1, block, width]) for x in held], dtype, step, shape, dtype)
        items, total = [op.Reshape(x, [-1, piece]) for x in held], count_of([outer, pieces])
        order = np.arange(block * pieces).reshape(block, pieces).T if pieces > 1 else np.arange(block)
        last = ints(plus(total, -1))

        def step_from(start: ir.Value) -> Parts:
            index = op.Min(op.Add(start, const(order)), last)  # The last piece fills up the last block.
            return step(*(op.Gather(x, index) for x in items))

        results = for_each([steps_to(total, block * pieces)], INT64, step_from, shape, dtype)
        return results if has_full_blocks else [cut(x, 0, 0, outer) for x in as_items(results)]

    def whole() -> Parts:
        results = run(held, outer)
        # A fixed number of rows gets its shape afterwards, since a Reshape at the end of a branch is a copy.
        return results if isinstance(outer, int) else as_items(results)

    def for_any(single: Way | None = None) -> Parts:
        return whole_or_in_blocks(held[0], outer, block, whole, in_blocks, dtype, single)

    few = most_rows(transform.n, is_complex, dtype) if inner == 1 else 0
    if few and isinstance(outer, int) and outer in (1, 2):
        results = redone_if_rounded(lambda: _fixed_rows(held, axis, outer, transform, finish), dtype)
    elif inner != 1 or isinstance(outer, int):
        results = for_any()
    elif few > 1:
        test = op.Less(outer, const([few + 1]))
        results = choose_all(
            "few", test, lambda: as_items(_few_rows(held, axis, outer, few, transform, finish)), for_any, dtype
        )
    else:
        # One row needs no Transpose, and its bins can be picked as items and not as rows.
        results = for_any(lambda: as_items(run(held, 1)))
    return results if axis == 1 and not isinstance(outer, int) else [reshape(x, *sizes[:axis], *item) for x in results]
