"""The ops of statically quantised layers, each as a float op whose result is rounded to its grid."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from faithful_ops.frontend import private
from faithful_ops.ops.quantized.packed import Packed, outside_the_trace, unpacked
from faithful_ops.ops.quantized.tensors import Grid, as_number_tensor, grid_of, written
from faithful_ops.registry import Function, traced_as


def quantized_op(*names: str) -> Callable[[Function], Function]:
    """Trace the function in place of these ops of `torch.ops.quantized`, whichever overload is called."""
    packets = [getattr(torch.ops.quantized, name) for name in names]
    overloads = (getattr(packet, name) for packet in packets for name in packet.overloads())
    return traced_as(*packets, *overloads, family="quantized")


def _with_relu(name: str, fused_name: str | None = None) -> Callable[[Function], Function]:
    """For an op that has a twin with a ReLU in it. The function gets what to do before it rounds, first."""

    def enter(function: Function) -> Function:
        quantized_op(name)(functools.partial(function, lambda x: x))
        quantized_op(fused_name or f"{name}_relu")(functools.partial(function, torch.relu))
        return function

    return enter


def _unpack(op: Any, packed: Any) -> Any:
    return outside_the_trace(lambda: op(packed.source if isinstance(packed, Packed) else packed))


for _name in ("linear", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "embedding_bag"):
    quantized_op(f"{_name}_unpack")(functools.partial(_unpack, getattr(torch.ops.quantized, f"{_name}_unpack")))
quantized_op("linear_unpack_fp16")(functools.partial(_unpack, torch.ops.quantized.linear_unpack_fp16))


def _like(x: Tensor, result: Tensor, scale: Any, zero_point: Any) -> Tensor:
    return Grid(scale, zero_point, grid_of(x).dtype).holding(result)


@_with_relu("linear")
def _linear(then: Callable[[Tensor], Tensor], X: Tensor, W_prepack: Any, Y_scale_i: Any, Y_zero_point_i: Any) -> Tensor:
    layer = unpacked(W_prepack)
    return _like(X, then(F.linear(X, layer.widened(), layer.tensors.get("bias"))), Y_scale_i, Y_zero_point_i)


@quantized_op("linear_leaky_relu")
def _linear_leaky_relu(X: Tensor, W_prepack: Any, Y_scale_i: Any, Y_zero_point_i: Any, negative_slope: float) -> Tensor:
    return _linear(lambda y: F.leaky_relu(y, negative_slope), X, W_prepack, Y_scale_i, Y_zero_point_i)


quantized_op("linear_tanh")(functools.partial(_linear, torch.tanh))


def _convolution(
    axes: int,
    then: Callable[[Tensor], Tensor],
    qx: Tensor,
    packed_weight: Any,
    output_scale: Any,
    output_zero_point: Any,
) -> Tensor:
    layer = unpacked(packed_weight)
    # One axis is packed as two, of which the first has one item.
    weight = layer.widened().squeeze(2) if axes == 1 else layer.widened()
    window = {name: x if name == "groups" else x[-axes:] for name, x in layer.window.items()}
    convolve = getattr(F, f"conv_transpose{axes}d" if "output_padding" in window else f"conv{axes}d")
    return _like(qx, then(convolve(qx, weight, layer.tensors.get("bias"), **window)), output_scale, output_zero_point)


for _axes in (1, 2, 3):
    _with_relu(f"conv{_axes}d")(functools.partial(_convolution, _axes))
    quantized_op(f"conv_transpose{_axes}d")(functools.partial(_convolution, _axes, lambda x: x))


@_with_relu("conv2d_add")
def _convolution_and_sum(then: Callable[[Tensor], Tensor], qx: Tensor, qaccum: Tensor, *rest: Any) -> Tensor:
    return _convolution(2, lambda y: then(y + qaccum), qx, *rest)


def _plus_number(then: Callable[[Tensor], Tensor], x: Tensor, number: Any) -> Tensor:
    """Eager moves the zero point by whole steps, and widens the grid by as many as that leaves the type's range."""
    grid = grid_of(x)
    low, high, scale = grid.limits.min, grid.limits.max, as_number_tensor(grid.scale, torch.float32)
    steps = (number / scale).round()
    moved = as_number_tensor(grid.zero_point, torch.float32) - steps
    zero_point = moved.clamp(low, high)
    wider = scale * (1 + (moved - zero_point).abs() / (high - low))
    return _like(x, then(x + steps * scale), wider, zero_point)


def _times_number(then: Callable[[Tensor], Tensor], x: Tensor, number: float) -> Tensor:
    """Eager keeps the integers, or mirrors them, and changes the grid."""
    grid = grid_of(x)
    zero_point = grid.zero_point if number > 0 else grid.limits.min + grid.limits.max - grid.zero_point
    return _like(x, then(x * number), *((grid.scale * abs(number), zero_point) if number else (1.0, 0)))


def _binary(
    combine: Callable[..., Tensor],
    with_number: Callable[..., Tensor],
    then: Callable[[Tensor], Tensor],
    qa: Any,
    qb: Any,
    scale: Any = None,
    zero_point: Any = None,
) -> Tensor:
    if scale is None:
        return with_number(then, *((qa, qb) if isinstance(qa, Tensor) else (qb, qa)))
    return _like(qa, then(combine(qa, qb)), scale, zero_point)


for _name, _with_number in (("add", _plus_number), ("mul", _times_number)):
    _with_relu(_name)(functools.partial(_binary, getattr(torch, _name), _with_number))
    _with_relu(f"{_name}_scalar")(functools.partial(_with_number))


@quantized_op("matmul")
def _matmul(qa: Tensor, qb: Tensor, scale: Any, zero_point: Any) -> Tensor:
    return _like(qa, qa @ qb, scale, zero_point)


@_with_relu("cat")
def _cat(then: Callable[[Tensor], Tensor], qx: Sequence[Tensor], dim: int, scale: Any, zero_point: Any) -> Tensor:
    first = grid_of(qx[0])
    scale, zero_point = first.scale if scale is None else scale, first.zero_point if zero_point is None else zero_point
    return _like(qx[0], then(torch.cat(list(qx), dim)), scale, zero_point)


def _batch_norm(
    then: Callable[[Tensor], Tensor], qx: Tensor, weight: Any, bias: Any, mean: Any, var: Any, eps: float, *grid: Any
) -> Tensor:
    return _like(qx, then(F.batch_norm(qx, mean, var, weight, bias, False, 0.0, eps)), *grid)


for _name in ("batch_norm", "batch_norm1d", "batch_norm2d", "batch_norm3d"):
    _with_relu(_name)(_batch_norm)


def _by_schema(name: str, formula: Callable[..., Tensor]) -> None:
    """For an op of one tensor. `formula` takes its arguments in order, but for the result's scale and zero point."""
    names = [argument.name for argument in private.schema(getattr(torch.ops.quantized, name).default).arguments]

    @quantized_op(name)
    def form(*args: Any, **kwargs: Any) -> Tensor:
        given = dict(zip(names, args, strict=False)) | kwargs
        x, inplace = given[names[0]], given.pop("inplace", False)
        own = grid_of(x)
        grid = given.pop("output_scale", own.scale), given.pop("output_zero_point", own.zero_point)
        result = _like(x, formula(*(given[key] for key in names if key in given)), *grid)
        return written(x, result) if inplace else result


_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "celu": F.celu,
    "clamp": torch.clamp,
    "elu": torch.ops.aten.elu,
    "group_norm": F.group_norm,
    "hardswish": F.hardswish,
    "instance_norm": lambda x, weight, bias, eps: F.instance_norm(x, weight=weight, bias=bias, eps=eps),
    "layer_norm": F.layer_norm,
    "leaky_relu": F.leaky_relu,
    "max_pool1d": F.max_pool1d,
    "max_pool2d": F.max_pool2d,
    "prelu": lambda x, weight: F.prelu(x, unpacked(weight).widened()),
    "relu6": F.relu6,
    "sigmoid": torch.sigmoid,
    "softmax": torch.softmax,
    "threshold": F.threshold,
}
for _name, _formula in _FORMULAS.items():
    _by_schema(_name, _formula)
