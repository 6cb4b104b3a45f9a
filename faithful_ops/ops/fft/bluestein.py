"""A transform of any dynamic length, from DFTs whose lengths are powers of two.

It is for a target that has no float64, and whose float32 DFT is accurate at those lengths only. Bluestein's
algorithm multiplies by the chirp exp(-i pi k^2 / n), convolves with its conjugate, and multiplies by it again.
"""

import math
from collections.abc import Sequence

import onnx_ir as ir

from faithful_ops.onnx.control_flow import iterate
from faithful_ops.onnx.graph import INT64, cast, const, op
from faithful_ops.onnx.sizes import Size, arange, cut, ints, pad_end, plus, reshape, scalar
from faithful_ops.onnx.terms import Term, as_term
from faithful_ops.ops.fft.parts import Parts, multiplied, packed, unpacked

_BITS = 24


def _square_modulo(k: Term, modulus: Term) -> Term:
    """k * k, less the multiple of an even modulus that is nearest to it, for integers k below 2^24.

    The square itself fits neither a float32 nor an int32. So it is built bit by bit, and every step is exact.
    """

    def next_bit(_: ir.Value, so_far: ir.Value, bits_left: ir.Value) -> tuple[None, ir.Value, ir.Value]:
        doubled, shifted = Term(so_far) * 2, Term(bits_left) * 2
        bit = shifted.apply("Floor")
        term = bit * k
        multiple = ((doubled + term) / modulus + 0.5).apply("Floor") * modulus
        return None, ((doubled - multiple) + term).value, (shifted - bit).value

    states = ((k - k).value, k.dtype), ((k * 2.0**-_BITS).value, k.dtype)
    return as_term(iterate("square", const(_BITS), next_bit, *states)[0], k.dtype)


def _padded_length(n: Size) -> ir.Value:
    """The least power of two that is at least 2n - 1."""
    halves = const([2**bit for bit in range(_BITS + 1)])
    too_short = op.ReduceSum(cast(op.Less(halves, ints(n)), INT64))
    return op.Gather(const([2 << bit for bit in range(_BITS + 2)]), too_short)


def _spectrum(z: Parts, inverse: int = 0) -> Parts:
    """Of [rows, length]. That is DFT's default axis in every opset, and a runtime may read no other."""
    return unpacked(op.DFT(packed(z), axis=1, inverse=inverse), True)


def by_powers_of_two(x: Parts, sizes: Sequence[Size], axis: int, forward: bool, dtype: ir.DataType) -> Parts:
    """What DFT gives along an axis."""
    n, order = sizes[axis], [*range(axis), *range(axis + 1, len(sizes)), axis]
    length, padding = Term.of(scalar(n), dtype), op.Sub(_padded_length(n), ints(n))
    angle = _square_modulo(Term.of(arange(n), dtype), length * 2) / length * (-math.pi if forward else math.pi)
    cos, sin = angle.apply("Cos"), angle.apply("Sin")

    def on_both_sides(w: Term) -> ir.Value:
        before_zero = cut(op.Slice(w.value, [-1], [-(2**31)], [0], [-1]), 0, 0, -1)
        gap = op.Sub(padding, ints(plus(n, -1)))
        return op.Reshape(op.Concat(pad_end(w.value, 0, gap), before_zero, axis=0), [1, -1])

    rows, chirp = [op.Reshape(op.Transpose(part, perm=order), ints(-1, n)) for part in x], [cos.value, sin.value]
    signal = _spectrum([pad_end(part, 1, padding) for part in multiplied(rows, chirp)])
    taps = _spectrum([on_both_sides(cos), on_both_sides(-sin)])
    rows = multiplied([cut(part, 1, 0, n) for part in _spectrum(multiplied(signal, taps), 1)], chirp)
    rows = rows if forward else [op.Div(part, length.value) for part in rows]
    back = [order.index(position) for position in range(len(sizes))]
    return [op.Transpose(reshape(part, *(sizes[k] for k in order)), perm=back) for part in rows]
