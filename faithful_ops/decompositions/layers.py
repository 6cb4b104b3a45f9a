"""Normalisation by planes, volume sampling and other layers."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from faithful_ops.catalogue import Call, decomposition
from faithful_ops.context import context, target_suffers
from faithful_ops.decompositions.pieces import is_empty, merged, missing
from faithful_ops.symbolic import is_symbolic
from faithful_ops.targets import Fault

aten = torch.ops.aten

_SHORT_SUM = 2**12
"""Up to this many items, the one running sum of InstanceNormalization stays within 1e-6."""
_DRIFTS = "the statistics of a large image or a long signal drift by up to 3e-3; float64 and an empty batch do not load"
_BY_ROWS = "that of a layer norm over one row"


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
    if is_symbolic(width := rows.shape[-1]):
        # A layer norm refuses rows of no items, so those become no rows.
        width = width + 1 // (width + 1)  # Tracing would simplify max(width, 1) away.
        rows = rows.reshape(batch, channels, math.prod(rows.shape[2:]) // width, width)
    # A group's variance is that within rows plus that between.
    means, spreads = torch.ops.faithful_ops.row_moments(rows.detach(), eps)
    means, spreads = (
        each.reshape(batch, groups, channels // groups * math.prod(rows.shape[2:-1])) for each in (means, spreads)
    )
    mean = means.mean(2, keepdim=True)
    spread = (spreads + (means - mean).square()).mean(2, keepdim=True)

    def per_plane(values: Tensor) -> Tensor:
        return values.expand(batch, groups, channels // groups).reshape(batch * channels)

    weight, bias = (each if each is None else per_plane(each.reshape(groups, -1)) for each in (weight, bias))
    planes = x.reshape(1, batch * channels, math.prod(x.shape[2:]))
    y = _by_statistics(planes, weight, bias, per_plane(mean), per_plane(spread - eps), eps)
    return [y.reshape(x.shape), mean[..., 0], spread[..., 0].rsqrt()]


@decomposition(
    "aten::group_norm",
    family="math",
    fixes=_DRIFTS,
    bound=_BY_ROWS,
    when=lambda call: _is_beyond_instance_normalization(call.input, call.input.shape[1] // call.num_groups),
)
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    return _normalized(input, num_groups, weight, bias, eps)[0]


@decomposition(
    "aten::native_group_norm",
    family="math",
    fixes=_DRIFTS,
    bound=_BY_ROWS,
    when=lambda call: _is_beyond_instance_normalization(call.input, call.C // call.group),
)
def native_group_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, N: int, C: int, HxW: int, group: int, eps: float
) -> list[Tensor]:
    return _normalized(input, group, weight, bias, eps)


def _takes_instance_norm(call: Call) -> bool:
    return _is_beyond_instance_normalization(call.input) if call.use_input_stats else call.input.dtype == torch.float64


@decomposition("aten::instance_norm", family="math", fixes=_DRIFTS, bound=_BY_ROWS, when=_takes_instance_norm)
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


@decomposition(
    "aten::layer_norm",
    "aten::native_layer_norm",
    family="math",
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
    moments = torch.ops.faithful_ops.row_moments(merged(input, -len(normalized_shape)), eps)
    mean, scale = moments[0].reshape(kept), moments[1].reshape(kept).rsqrt()
    result = (input - mean) * scale
    result = result if weight is None else result * weight
    result = result if bias is None else result + bias
    return result if context().op is aten.layer_norm.default else [result, mean, scale]


_FIRST_OPSET_WITH_VOLUMES = 20
_NEAREST, _BORDER, _REFLECTION = 1, 1, 2


def _has_volumes() -> bool:
    return context().opset >= _FIRST_OPSET_WITH_VOLUMES and not target_suffers(Fault.GRID_SAMPLE_TAKES_NO_VOLUME)


def _source_position(coordinate: Tensor, length: int, padding_mode: int, align_corners: bool) -> Tensor:
    """From the grid's -1 to 1, to a position among the items of an axis."""
    size = coordinate.new_full((), length)
    span, start = (size - 1, 0.0) if align_corners else (size, -0.5)
    offset = (coordinate + 1) / 2 * span
    if padding_mode == _REFLECTION:
        period = (2 * span).clamp(min=1)
        offset = (offset - period * (offset / period).round()).abs()
    position = offset + start
    return torch.minimum(position.clamp(min=0), size - 1) if padding_mode in (_BORDER, _REFLECTION) else position


@missing(
    "grid_sampler grid_sampler_3d",
    bound="that of a sum of 8 products",
    fixes="a volume does not load before opset 20, and `grid_sampler_3d` does not export",
    when=lambda call: call.input.ndim == 5 and (not _has_volumes() or context().op is aten.grid_sampler_3d.default),
)
def sample_volume(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    if _has_volumes():
        return aten.grid_sampler(input, grid, interpolation_mode, padding_mode, align_corners)
    points, taps = grid.reshape(grid.shape[0], 1, math.prod(grid.shape[1:4]), 3), []
    for axis, length in enumerate(input.shape[2:]):
        position = _source_position(points[..., 2 - axis], length, padding_mode, align_corners)
        low = position.round() if interpolation_mode == _NEAREST else position.floor()
        pairs: list[tuple[Tensor, Any]] = [(low, 1.0)]
        if interpolation_mode != _NEAREST:
            pairs = [(low, low + 1 - position), (low + 1, position - low)]
        stride = math.prod(input.shape[3 + axis :])
        taps.append([(place.long() * stride, (place >= 0) & (place < length), weight) for place, weight in pairs])
    voxels, terms = merged(input, 2), []
    for (z, in_z, by_z), (y, in_y, by_y), (x, in_x, by_x) in itertools.product(*taps):
        inside = in_z & in_y & in_x
        items = voxels.gather(2, ((z + y + x) * inside).expand(-1, input.shape[1], -1))
        terms.append(torch.where(inside, items * (by_z * by_y * by_x), 0.0))
    return sum(terms[1:], terms[0]).reshape(*input.shape[:2], *grid.shape[1:4])


@missing("rrelu_with_noise_functional", bound="one rounding")
def rrelu(
    self: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> tuple[Tensor, Tensor]:
    if not training:
        return aten.leaky_relu(self, (lower + upper) / 2), noise
    slopes = torch.where(self <= 0, torch.rand_like(self) * (upper - lower) + lower, 1.0)
    return self * slopes, slopes


_BY_DIFFERENCES = 2
"""The `compute_mode` that never uses a matrix product."""


@missing("pdist _pdist_forward", bound="that of the sum over the features")
def pdist(self: Tensor, p: float = 2.0) -> Tensor:
    rows = torch.arange(self.shape[0], device=self.device)
    count = self.shape[0] * (self.shape[0] - 1) // 2
    # The result is the upper triangle. Where one of its rows ends, the next one's start is skipped.
    ends = (self.shape[0] - 1 - rows).cumsum(0)
    skipped = rows.new_zeros(count + 1).scatter_add(0, ends, rows + 2).cumsum(0)[:count]
    places = torch.arange(count, device=self.device) + skipped + 1
    return torch.ops.faithful_ops.distances(self, self, p, _BY_DIFFERENCES).flatten().gather(0, places)
