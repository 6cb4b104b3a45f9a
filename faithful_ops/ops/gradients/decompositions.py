"""Backward ops that torch's exporter neither translates nor decomposes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from faithful_ops.onnx.context import context
from faithful_ops.ops.entries import SUMS, missing
from faithful_ops.ops.shapes.windows import take_windows, window_places
from faithful_ops.ops.tensors import along, positions
from faithful_ops.registry import per_axis

aten = torch.ops.aten
_OF_ITS_OPS = "that of its ops"


@missing("silu_backward", bound=_OF_ITS_OPS)
def silu_backward(grad_output: Tensor, self: Tensor) -> Tensor:
    gate = self.sigmoid()
    return grad_output * gate * (1 + self * (1 - gate))


@missing("mish_backward", bound=_OF_ITS_OPS)
def mish_backward(grad_output: Tensor, self: Tensor) -> Tensor:
    gate = F.softplus(self).tanh()
    return grad_output * (gate + self * self.sigmoid() * (1 - gate * gate))


@missing("_cdist_backward", bound=SUMS)
def cdist_backward(grad: Tensor, x1: Tensor, x2: Tensor, p: float, cdist: Tensor) -> Tensor:
    gaps, lengths = x1.unsqueeze(-2) - x2.unsqueeze(-3), cdist.unsqueeze(-1)
    slopes = gaps.sign() * ((gaps.abs() == lengths) if p == math.inf else (gaps.abs() / lengths).pow(p - 1))
    return (slopes.masked_fill((gaps == 0) | (p == 0), 0) * grad.unsqueeze(-1)).sum(-2)


def _added_at(x: Tensor, dim: int, places: Tensor, length: Any) -> Tensor:
    """The transpose of `index_select` from an axis of this length."""
    return x.new_zeros((*x.shape[:dim], length, *x.shape[dim + 1 :])).index_add(dim, places, x)


def _spread(x: Tensor, dim: int, starts: Tensor, ends: Tensor, longest: Any, length: Any) -> Tensor:
    """Each item is added to the places from its start up to its end, on an axis of this length."""
    places = starts.unsqueeze(1) + torch.arange(longest, device=x.device)
    is_inside = (places >= 0) & (places < ends.clamp(max=length).unsqueeze(1))
    rows = x.movedim(dim, -1).unsqueeze(-1).masked_fill(~is_inside, 0).flatten(-2)
    return _added_at(rows, x.ndim - 1, (places * is_inside).flatten(), length).movedim(-1, dim)


def _weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, options: Sequence[Sequence[int]], groups: int) -> Tensor:
    """Of a convolution that is not transposed: each window of x, times the gradient at its result."""
    (stride, padding, dilation), rank = options, x.ndim - 2
    x = F.pad(x, [n for n in reversed(padding) for _ in range(2)])
    for axis in range(rank):
        places = window_places(x, grad.shape[2 + axis], weight.shape[2 + axis], stride[axis], dilation[axis])
        x = take_windows(x, 2 + 2 * axis, places)
    count = grad.shape[0] * math.prod(grad.shape[2:])
    windows = x.permute(1, *range(3, x.ndim, 2), 0, *range(2, x.ndim, 2)).reshape(
        groups, math.prod(weight.shape[1:]), count
    )
    by_output = grad.transpose(0, 1).reshape(groups, weight.shape[0] // groups, count)
    return (by_output @ windows.transpose(1, 2)).reshape(weight.shape)


@missing("convolution_backward", bound=SUMS)
def convolution_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """What is not asked for is never read, and so is dropped."""
    rank = input.ndim - 2
    options = stride, padding, dilation = [per_axis(list(option), rank) for option in (stride, padding, dilation)]
    # A stride can leave the input's last items unread, so the result is made long enough for any, and then cut.
    extra = [0 if transposed else step - 1 for step in stride]
    to_input = aten.convolution(grad_output, weight, None, stride, padding, dilation, not transposed, extra, groups)
    for dim in range(2, input.ndim):
        if stride[dim - 2] > 1 or transposed:
            to_input = to_input.index_select(dim, positions(input, dim).flatten())
    pair = (input, grad_output) if transposed else (grad_output, input)
    to_weight = _weight_gradient(*pair, weight, options, groups) if output_mask[1] else weight
    return to_input, to_weight, grad_output.sum([0, *range(2, input.ndim)])


def _rank() -> int:
    """The number of axes that the pool works on, from the op's name."""
    return 3 if "3d" in str(context().op) else 2


@missing("avg_pool2d_backward avg_pool3d_backward", bound=SUMS)
def avg_pool_backward(
    grad_output: Tensor,
    self: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    rank = _rank()
    options = (per_axis(option, rank) for option in (kernel_size, stride or kernel_size, padding))
    for dim, window, step, margin in zip(range(self.ndim - rank, self.ndim), *options, strict=True):
        starts, length = positions(grad_output, dim).flatten() * step - margin, self.shape[dim]
        ends = (starts + window).clamp(max=length + margin)
        counts = ends - starts if count_include_pad else ends.clamp(max=length) - starts.clamp(min=0)
        shares = grad_output if divisor_override else grad_output / along(counts, dim, self.ndim)
        grad_output = _spread(shares, dim, starts, ends, window, length)
    return grad_output / divisor_override if divisor_override else grad_output


@missing("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward", bound=SUMS)
def adaptive_avg_pool_backward(grad_output: Tensor, self: Tensor) -> Tensor:
    for dim in range(self.ndim - _rank(), self.ndim):
        before, after = self.shape[dim], grad_output.shape[dim]
        results = positions(grad_output, dim).flatten()
        starts, ends = results * before // after, ((results + 1) * before + after - 1) // after
        shares = grad_output / along(ends - starts, dim, self.ndim)
        grad_output = _spread(shares, dim, starts, ends, before // after + 2, before)
    return grad_output


@missing(
    "adaptive_max_pool2d_backward max_pool2d_with_indices_backward "
    "adaptive_max_pool3d_backward max_pool3d_with_indices_backward",
    bound=SUMS,
)
def max_pool_backward(grad_output: Tensor, self: Tensor, *rest: Any) -> Tensor:
    """The indices come last."""
    rank = _rank()
    zeros = self.new_zeros((*self.shape[:-rank], math.prod(self.shape[-rank:])))
    return zeros.scatter_add(-1, rest[-1].flatten(-rank), grad_output.flatten(-rank)).reshape(self.shape)


@missing("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward", bound=SUMS)
def replication_pad_backward(grad_output: Tensor, self: Tensor, padding: Sequence[int]) -> Tensor:
    for dim, before in zip(reversed(range(self.ndim)), padding[::2], strict=False):
        places = (positions(grad_output, dim).flatten() - before).clamp(0, self.shape[dim] - 1)
        grad_output = _added_at(grad_output, dim, places, self.shape[dim])
    return grad_output
