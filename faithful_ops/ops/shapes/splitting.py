"""Ops that split, difference or drop an axis, and that torch traces by branching on its length."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from faithful_ops.frontend.guards.assumptions import branch, own_formula, require, with_zero
from faithful_ops.ops.symbolic import in_example, is_symbolic
from faithful_ops.ops.tensors import Dims
from faithful_ops.registry import Call, traced_as


def _cut(x: Tensor, dim: int, start: Any, end: Any) -> Tensor:
    return torch.ops.aten.slice(x, dim, start, end)


def _is_free(x: Tensor, dim: Any) -> bool:
    return isinstance(dim, int) and -x.ndim <= dim < x.ndim and is_symbolic(x.shape[dim])


@traced_as(
    torch.chunk,
    Tensor.chunk,
    torch.unsafe_chunk,
    Tensor.unsafe_chunk,
    family="arguments",
    when=lambda call: _is_free(call.input, call.dim) and call.chunks > 0 and in_example(call.input.shape[call.dim]),
)
def _chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Eager gives fewer pieces than were asked for if the last would be empty."""
    length: Any = input.shape[dim]
    step = (length + chunks - 1) // chunks
    n, each = (with_zero(own_formula(size)) for size in (length, step))

    def has_at_least(k: int) -> bool:
        return branch(sympy.Or((k - 1) * each < n, sympy.Eq(n, 0)), (k - 1) * step.node.hint < length.node.hint, length)

    count = next(filter(has_at_least, range(chunks, 1, -1)), 1)
    # The last takes all the rest, so that the pieces make up the whole at any size.
    return tuple(_cut(input, dim, i * step, (i + 1) * step if i + 1 < count else None) for i in range(count))


def _is_one_piece(call: Call) -> bool:
    length = in_example(call.input.shape[call.dim]) if _is_free(call.input, call.dim) else None
    return length is not None and isinstance(call.split_size, int) and 0 < length <= call.split_size


@traced_as(torch.split, Tensor.split, torch.unsafe_split, Tensor.unsafe_split, family="arguments", when=_is_one_piece)
def _split_in_one(input: Tensor, split_size: int, dim: int = 0) -> tuple[Tensor]:
    """torch's count of the pieces is 0 for an empty axis, where eager gives one."""
    require(input.shape[dim] <= split_size)
    return (input.view_as(input),)


@traced_as(
    torch.tensor_split,
    Tensor.tensor_split,
    family="arguments",
    when=lambda call: _is_free(call.input, call.dim) and isinstance(call.sections, int) and call.sections > 0,
)
def _tensor_split(input: Tensor, sections: int, dim: int = 0) -> tuple[Tensor, ...]:
    length = input.shape[dim]
    edges = [i * (length // sections) + torch.sym_min(i, length % sections) for i in range(1, sections)]
    return tuple(_cut(input, dim, start, end) for start, end in zip([None, *edges], [*edges, None], strict=True))


@traced_as(
    torch.diff,
    Tensor.diff,
    family="arguments",
    when=lambda call: (
        call.n > 0 and any(x is not None and _is_free(x, call.dim) for x in (call.input, call.prepend, call.append))
    ),
)
def _diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    parts = [x for x in (prepend, input, append) if x is not None]
    x = torch.cat(parts, dim) if parts[1:] else input
    for _ in range(n):
        later, earlier = _cut(x, dim, 1, None), _cut(x, dim, None, -1)
        x = later ^ earlier if x.dtype == torch.bool else later - earlier
    return x


def _asked_axes(x: Tensor, dim: Dims) -> Sequence[int]:
    return range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim


def _squeezes_a_free_axis(call: Call) -> bool:
    free = [call.input.shape[axis] for axis in _asked_axes(call.input, call.dim) if _is_free(call.input, axis)]
    # Without `dim`, the file's Squeeze drops whichever axes are 1 in that run, as eager does.
    return any(in_example(n) == 1 if call.dim is None else in_example(n) is not None for n in free)


def _squeezing(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def squeeze(input: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
        """A tensor's rank is fixed in the file, so whether an axis is 1 is a branch like any other."""
        ones = [axis % input.ndim for axis in _asked_axes(input, dim) if input.shape[axis] == 1]
        return original(input, ones) if ones else input.view_as(input)

    return squeeze


traced_as(torch.squeeze, Tensor.squeeze, family="arguments", when=_squeezes_a_free_axis)(_squeezing(torch.squeeze))
traced_as(torch.squeeze_copy, family="arguments", when=_squeezes_a_free_axis)(_squeezing(torch.squeeze_copy))
