"""What `stft` and `istft` share: signals and windows that may be real or complex."""

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.context import context
from faithful_ops.onnx.graph import DOUBLE, cast, const, dtype_of, op, opmath
from faithful_ops.ops.fft.parts import Parts, unpacked


def multiplied(a: Parts, b: Parts) -> Parts:
    if len(a) == 1 or len(b) == 1:
        return [op.Mul(x, y) for x in a for y in b]
    return [op.Sub(op.Mul(a[0], b[0]), op.Mul(a[1], b[1])), op.Add(op.Mul(a[0], b[1]), op.Mul(a[1], b[0]))]


def centred_window(window: ir.Value | None, length: int, n: int, dtype: ir.DataType) -> Parts:
    window = const(np.ones(length), dtype) if window is None else cast(window, dtype)
    left, taps = (n - length) // 2, unpacked(window, context().is_complex("window"))
    return [op.Pad(w, [left, n - length - left]) if length < n else w for w in taps]


def result_type_of(x: ir.Value, window: ir.Value | None) -> ir.DataType:
    if window is None or window.dtype == x.dtype or not dtype_of(window).is_floating_point():
        return dtype_of(x)
    return DOUBLE if DOUBLE in (x.dtype, window.dtype) else opmath(dtype_of(x))
