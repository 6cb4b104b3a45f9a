"""Ops that cut, pool or drop an axis, and that torch traces by branching on its length."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from faithful_ops.frontend.guards.assumptions import assume_count
from faithful_ops.ops.shapes.broadcasting import broadcast
from faithful_ops.ops.symbolic import in_example, is_dynamic, is_symbolic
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
    count = -(-length.node.hint // step.node.hint)
    if count < chunks:
        assume_count(((count - 1) * step < length) & (length <= count * step))
    elif count > 1:
        assume_count((count - 1) * step < length, unless_empty=length)
    # The last takes all the rest, so that the pieces make up the whole at any size.
    return tuple(_cut(input, dim, i * step, (i + 1) * step if i + 1 < count else None) for i in range(count))


def _is_one_piece(call: Call) -> bool:
    length = in_example(call.input.shape[call.dim]) if _is_free(call.input, call.dim) else None
    return length is not None and isinstance(call.split_size, int) and 0 < length <= call.split_size


@traced_as(torch.split, Tensor.split, torch.unsafe_split, Tensor.unsafe_split, family="arguments", when=_is_one_piece)
def _split_in_one(input: Tensor, split_size: int, dim: int = 0) -> tuple[Tensor]:
    """torch's count of the pieces is 0 for an empty axis, where eager gives one."""
    assume_count(input.shape[dim] <= split_size)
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


@traced_as(
    torch.take_along_dim,
    Tensor.take_along_dim,
    family="arguments",
    when=lambda call: (
        call.dim is not None and call.input.ndim == call.indices.ndim and is_dynamic(call.input, call.indices)
    ),
)
def _take_along_dim(input: Tensor, indices: Tensor, dim: int) -> Tensor:
    axis = range(input.ndim)[dim]
    if input.is_complex():
        return torch.complex(*(_take_along_dim(part, indices, dim) for part in (input.real, input.imag)))
    places = torch.where(indices < 0, indices + input.shape[axis], indices)
    return broadcast(input, indices, axis).gather(axis, broadcast(places, input, axis))


@traced_as(
    torch.repeat_interleave,
    Tensor.repeat_interleave,
    family="arguments",
    when=lambda call: is_dynamic(call.repeats) and call.repeats.ndim == 1,
)
def _repeat_interleave(input: Tensor, repeats: Tensor, dim: int | None = None, *, output_size: Any = None) -> Tensor:
    """A single count stands for every item."""
    x, axis = (input.flatten(), 0) if dim is None else (input, dim)
    # A broadcast would make tracing take the two lengths for one.
    given = repeats.new_full((), repeats.shape[0], dtype=torch.int64)
    fits, rule = (given == 1) | (given == x.shape[axis]), "repeat_interleave: repeats must have one count for each item"
    places = torch.ops.faithful_ops.provided(torch.arange(x.shape[axis], device=repeats.device), fits, rule)
    counts = repeats.index_select(0, places * (given != 1))
    # Given the total, the indices come from our own decomposition, which also takes no items at all.
    total: Any = counts.sum().item() if output_size is None else output_size
    torch._check(total >= 0)
    return x.index_select(axis, torch.repeat_interleave(counts, output_size=total))


def _asked_axes(x: Tensor, dim: int | Sequence[int] | None) -> Sequence[int]:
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
