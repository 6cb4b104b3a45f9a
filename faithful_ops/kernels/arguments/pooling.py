"""Average pooling with a divisor of the caller's choice."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from faithful_ops.kernels.catalogue import kernel
from faithful_ops.kernels.graph import const, dtype_of, op, rank_of

_FIXES, _BOUND = "`divisor_override` is dropped", "that of the sum, and two roundings"


def _per_axis(option: int | Sequence[int], axes: int) -> list[int]:
    items = [option] if isinstance(option, int) else list(option)
    return items * (axes // len(items))


def _pool_with_divisor(
    x: ir.Value,
    axes: int,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    divisor: int | None,
) -> ir.Value:
    if divisor is None:
        return NotImplemented
    window, strides, before = (_per_axis(option, axes) for option in (kernel_size, stride or kernel_size, padding))
    # Zeros make every window whole. In ceil mode the last may overhang, but must start inside the input.
    after = [min(p + s - 1, k - 1) if ceil_mode else p for k, s, p in zip(window, strides, before, strict=True)]
    dtype, unbatched = dtype_of(x), rank_of(x) == axes + 1
    x = op.Unsqueeze(x, [0]) if unbatched else x
    x = op.Pad(x, [0, 0, *before, 0, 0, *after]) if any(after) else x
    mean = op.AveragePool(x, kernel_shape=window, strides=strides, count_include_pad=1)
    result = op.Mul(mean, const(math.prod(window) / divisor, dtype))
    return op.Squeeze(result, [0]) if unbatched else result


@kernel("aten::avg_pool2d", family="arguments", fixes=_FIXES, bound=_BOUND)
def aten_avg_pool2d(
    self: ir.Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> ir.Value:
    """avg_pool2d(Tensor self, int[2] kernel_size, int[2] stride=[], int[2] padding=0, ...) -> Tensor"""
    return _pool_with_divisor(self, 2, kernel_size, stride, padding, ceil_mode, divisor_override)


@kernel("aten::avg_pool3d", family="arguments", fixes=_FIXES, bound=_BOUND)
def aten_avg_pool3d(
    self: ir.Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> ir.Value:
    """avg_pool3d(Tensor self, int[3] kernel_size, int[3] stride=[], int[3] padding=0, ...) -> Tensor"""
    return _pool_with_divisor(self, 3, kernel_size, stride, padding, ceil_mode, divisor_override)
