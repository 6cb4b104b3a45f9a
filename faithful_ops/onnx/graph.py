"""Small pieces for building graphs, shared by all kernels.

A kernel's arguments have a dtype and a shape. The values that it makes have neither until it returns,
so a float constant must always be given its type: onnxscript would make it float32.
"""

from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
import torch
from onnxscript.onnx_opset import opset18

from faithful_ops.onnx.context import context

# onnxscript's annotations describe script mode, not the tracing that kernels run under.
op: Any = opset18

Size: TypeAlias = int | ir.Value
"""A size: an int when it is static, else an INT64 tensor of one element."""

BOOL = ir.DataType.BOOL
INT32 = ir.DataType.INT32
INT64 = ir.DataType.INT64
FLOAT = ir.DataType.FLOAT
DOUBLE = ir.DataType.DOUBLE
HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
TORCH_TYPES = {
    ir.DataType.BOOL: torch.bool,
    ir.DataType.UINT8: torch.uint8,
    ir.DataType.UINT16: torch.uint16,
    ir.DataType.UINT32: torch.uint32,
    ir.DataType.UINT64: torch.uint64,
    ir.DataType.INT8: torch.int8,
    ir.DataType.INT16: torch.int16,
    ir.DataType.INT32: torch.int32,
    ir.DataType.INT64: torch.int64,
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.BFLOAT16: torch.bfloat16,
    ir.DataType.FLOAT: torch.float32,
    ir.DataType.DOUBLE: torch.float64,
}
END = 2**63 - 1
"""A Slice end that means "all the rest"."""


def dtype_of(x: ir.Value) -> ir.DataType:
    assert x.dtype is not None
    return x.dtype


def shape_of(x: ir.Value) -> ir.Shape:
    assert x.shape is not None
    return x.shape


def rank_of(x: ir.Value) -> int:
    return len(shape_of(x))


def opmath(dtype: ir.DataType) -> ir.DataType:
    """The type that PyTorch computes in."""
    return FLOAT if dtype in HALF_TYPES else dtype


def const(value: Any, dtype: ir.DataType = INT64) -> ir.Value:
    with np.errstate(over="ignore"):
        array = np.asarray(value).astype(dtype.numpy(), order="C")
    result = op.Constant(value=ir.Tensor(array, dtype=dtype))
    result.dtype, result.shape = dtype, ir.Shape(array.shape)
    return result


def cast(x: ir.Value, dtype: ir.DataType) -> ir.Value:
    if x.dtype == dtype:
        return x
    result = op.Cast(x, to=dtype)
    result.dtype, result.shape = dtype, x.shape
    return result


def narrow_to(x: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Round a result that was computed in `opmath(dtype)`."""
    return op.Cast(x, to=dtype) if dtype in HALF_TYPES else x


def size(x: ir.Value, axis: int) -> Size:
    if x.shape is not None and isinstance(static := x.shape[axis], int):
        return static
    return as_size(op.Shape(x, start=axis, end=axis + 1 or END))


def as_size(length: ir.Value) -> ir.Value:
    """Note that a value is a vector of one INT64, which spares `ints` a Reshape."""
    length.dtype, length.shape = INT64, ir.Shape([1])
    return length


def _as_vector(x: ir.Value) -> ir.Value:
    return x if x.shape is not None and len(x.shape) == 1 else op.Reshape(x, [-1])


def ints(*items: Size) -> ir.Value:
    """A 1-D INT64 tensor, from static and dynamic sizes or whole shapes."""
    if all(isinstance(item, int) for item in items):
        return const(items)
    parts = [const([item]) if isinstance(item, int) else _as_vector(item) for item in items]
    return op.Concat(*parts, axis=0) if len(parts) > 1 else parts[0]


def scalar(count: Size) -> ir.Value:
    return const(count) if isinstance(count, int) else op.Reshape(count, const([]))


def arange(count: Size) -> ir.Value:
    return op.Range(const(0), scalar(count), const(1))


def reshape(x: ir.Value, *sizes: Size) -> ir.Value:
    """Reshape to sizes that are all given; any may be zero."""
    return op.Reshape(x, ints(*sizes), allowzero=1)


def cut(x: ir.Value, axis: int, start: Size, end: Size = END) -> ir.Value:
    return op.Slice(x, ints(start), ints(end), [axis])


def pad_end(x: ir.Value, axis: int, count: Size) -> ir.Value:
    """Append zeros to a floating tensor."""
    if isinstance(count, int) and count == 0:
        return x
    return op.Pad(x, ints(0, count), None, [axis])


_ONNX_TYPES = {torch_type: dtype for dtype, torch_type in TORCH_TYPES.items()}


def onnx_type(dtype: torch.dtype) -> ir.DataType | None:
    """The element type that a tensor has in the graph, where a complex one is a pair."""
    return _ONNX_TYPES.get(dtype.to_real())


def eager_type() -> ir.DataType | None:
    """The element type of the result of the call that is being translated, if that call was traced."""
    return next((onnx_type(result.dtype) for result in context().traced_results()), None)


def fits_type(number: float, dtype: ir.DataType) -> bool:
    """Whether this floating type holds the number exactly."""
    with np.errstate(over="ignore"):
        return float(np.array(number).astype(dtype.numpy())) == number
