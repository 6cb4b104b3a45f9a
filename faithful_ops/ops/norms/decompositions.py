"""Normalisation by planes, volume sampling and other layers."""

import math

import torch
from torch import Tensor

from faithful_ops.onnx.context import context, target_suffers
from faithful_ops.onnx.target import Fault
from faithful_ops.ops.entries import math_decomposition, shorthand
from faithful_ops.ops.symbolic import is_symbolic
from faithful_ops.ops.tensors import is_empty, merged
from faithful_ops.registry import Call, decomposition

aten = torch.ops.aten

_SHORT_SUM = 2**12
"""Up to this many items, the one running sum of InstanceNormalization stays within 1e-6."""
_DRIFTS = "the statistics of a large image or a long signal drift by up to 3e-3; float64 and an empty batch do not load"
_BY_ROWS = "that of a layer norm over one row"
_by_rows = shorthand(decomposition, family="math", fixes=_DRIFTS, bound=_BY_ROWS)


def _is_beyond_instance_normalization(x: Tensor, channels: int = 1) -> bool:
    items = channels * math.prod(x.shape[2:])
    return is_symbolic(items) or items > _SHORT_SUM or x.dtype == torch.float64 or is_empty(x)


def _by_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    """A batch norm, which takes one pass over x."""
    return aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, 0.0, eps)[0]


def _normalized(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> list[Tensor]:
    """The result, and each group's mean and inverse deviation."""
    batch, channels = x.shape[:2]
    if is_empty(x):
        return [x, *[x.new_zeros((batch, groups))] * 2]
    rows = x if x.ndim > 2 else x.unsqueeze(2)
    while rows.ndim > 3 and not is_symbolic(items := math.prod(rows.shape[-2:])) and items <= _SHORT_SUM:
        rows = merged(rows, -2)  # Each row costs as much as some 50 items.
    if is_symbolic(width := rows.shape[-1]):
        # Rows of no items have no mean, so those become no rows.
        width = width + 1 // (width + 1)  # Tracing would simplify max(width, 1) away.
        rows = rows.reshape(batch, channels, math.prod(rows.shape[2:]) // width, width)
    # A group's variance is that within rows plus that between.
    means, spreads = torch.ops.faithful_ops.row_moments(rows.detach())
    means, spreads = (
        each.reshape(batch, groups, channels // groups * math.prod(rows.shape[2:-1])) for each in (means, spreads)
    )
    mean = means.mean(2, keepdim=True)
    spread = (spreads + (means - mean).square()).mean(2, keepdim=True)

    def per_plane(values: Tensor) -> Tensor:
        return values.expand(batch, groups, channels // groups).reshape(batch * channels)

    weight, bias = (each if each is None else per_plane(each.reshape(groups, -1)) for each in (weight, bias))
    planes = x.reshape(1, batch * channels, math.prod(x.shape[2:]))
    y = _by_statistics(planes, weight, bias, per_plane(mean), per_plane(spread), eps)
    return [y.reshape(x.shape), mean[..., 0], (spread[..., 0] + eps).rsqrt()]


def _takes_group_norm(call: Call) -> bool:
    x = call.input
    # Optimisers fuse the stock form of such a call, into an op that only GPUs have.
    is_fused = x.ndim == 4 and call.weight is not None and call.bias is not None
    # That form fails on an empty batch, which only a half-precision model gives up for the fusion.
    is_wanted = x.dtype.itemsize == 2 or not is_symbolic(x.shape[0])
    if is_fused and is_wanted and not target_suffers(Fault.LONG_NORMS_DRIFT):
        return x.dtype == torch.float64 or is_empty(x)
    return _is_beyond_instance_normalization(x, x.shape[1] // call.num_groups)


@_by_rows("group_norm", when=_takes_group_norm)
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    return _normalized(input, num_groups, weight, bias, eps)[0]


@_by_rows("native_group_norm", when=lambda call: _is_beyond_instance_normalization(call.input, call.C // call.group))
def native_group_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, N: int, C: int, HxW: int, group: int, eps: float
) -> list[Tensor]:
    return _normalized(input, group, weight, bias, eps)


def _takes_instance_norm(call: Call) -> bool:
    return _is_beyond_instance_normalization(call.input) if call.use_input_stats else call.input.dtype == torch.float64


@_by_rows("instance_norm", when=_takes_instance_norm)
def instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    if use_input_stats:
        return _normalized(input, input.shape[1], weight, bias, eps)[0]
    return _by_statistics(input, weight, bias, running_mean, running_var, eps)


_LONG_LAYER = 2**15
"""Up to this many items LayerNormalization stays within 1e-5, and a transformer's must stay whole for its fusions."""


def _has_long_rows(call: Call) -> bool:
    items = math.prod(call.normalized_shape)
    is_long = is_symbolic(items) or items > _LONG_LAYER
    return is_long and call.input.dtype != torch.float64 and not is_empty(call.input)


@math_decomposition(
    "layer_norm native_layer_norm",
    fixes="the statistics of a whole signal drift by up to 4e-4",
    bound=_BY_ROWS,
    when=_has_long_rows,
)
def long_layer_norm(
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor | list[Tensor]:
    kept = (*input.shape[: -len(normalized_shape)], *[1] * len(normalized_shape))
    moments = torch.ops.faithful_ops.row_moments(merged(input, -len(normalized_shape)))
    mean, scale = moments[0].reshape(kept), (moments[1].reshape(kept) + eps).rsqrt()
    result = (input - mean) * scale
    result = result if weight is None else result * weight
    result = result if bias is None else result + bias
    return result if context().op is aten.layer_norm.default else [result, mean, scale]
