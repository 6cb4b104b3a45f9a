"""Element types, constants and casts: what every kernel and pass builds its nodes from.

A kernel's arguments have a dtype and a shape. The values that it makes have neither until it returns,
so a float constant must always be given its type: onnxscript would make it float32.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from onnxscript.onnx_opset import opset18

from faithful_ops.onnx.context import context

# onnxscript's annotations describe script mode, not the tracing that kernels run under.
op: Any = opset18


BOOL = ir.DataType.BOOL
INT32 = ir.DataType.INT32
INT64 = ir.DataType.INT64
FLOAT = ir.DataType.FLOAT
DOUBLE = ir.DataType.DOUBLE
_INTEGERS = tuple(dtype for dtype in ir.DataType if dtype.is_integer() and dtype.bitwidth >= 8)
HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
TORCH_TYPES = {dtype: to_torch_dtype(dtype) for dtype in (BOOL, *_INTEGERS, *HALF_TYPES, FLOAT, DOUBLE)}
TORCH_HALF_TYPES = tuple(TORCH_TYPES[dtype] for dtype in HALF_TYPES)


def emit(op_type: str, *inputs: Any, **attributes: Any) -> Any:
    """`op`, for an op that is given by its name."""
    return getattr(op, op_type)(*inputs, **attributes)


def node_of(x: ir.Value) -> ir.Node:
    node = x.producer()
    assert node is not None
    return node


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


def typed(x: ir.Value, dtype: ir.DataType, shape: Iterable[Any] | None = None) -> ir.Value:
    """x, after its type has been noted on it, and its shape if that is given."""
    x.dtype, x.shape = dtype, x.shape if shape is None else ir.Shape(shape)
    return x


def const(value: Any, dtype: ir.DataType = INT64, add: Callable[..., ir.Value] = emit) -> ir.Value:
    with np.errstate(over="ignore"):
        array = np.asarray(value).astype(dtype.numpy(), order="C")
    return typed(add("Constant", value=ir.Tensor(array, dtype=dtype)), dtype, array.shape)


def as_value(x: ir.Value | float, dtype: ir.DataType = INT64) -> ir.Value:
    return x if isinstance(x, ir.Value) else const(x, dtype)


def cast(x: ir.Value, dtype: ir.DataType) -> ir.Value:
    return x if x.dtype == dtype else typed(op.Cast(x, to=dtype), dtype, x.shape)


def narrow_to(x: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Round a result that was computed in `opmath(dtype)`."""
    return op.Cast(x, to=dtype) if dtype in HALF_TYPES else x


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


def has_float64() -> bool:
    return context().target.has_type(DOUBLE)


def transposed(x: ir.Value) -> ir.Value:
    """With its last two axes swapped."""
    return op.Transpose(x, perm=[*range(rank_of(x) - 2), rank_of(x) - 1, rank_of(x) - 2])
