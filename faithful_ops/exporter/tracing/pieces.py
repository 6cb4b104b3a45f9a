"""Ops that cut, pool or drop an axis, and that torch traces by branching on its length."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from faithful_ops.catalogue import Call
from faithful_ops.context import RefusedError
from faithful_ops.decompositions.adaptive_pooling import adaptive_maximum
from faithful_ops.decompositions.broadcasting import broadcast
from faithful_ops.exporter.guards.assumptions import assume_count
from faithful_ops.exporter.tracing.forms import has_symbolic_number, traced_as
from faithful_ops.symbolic import in_example, is_dynamic, is_symbolic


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


@traced_as(F.max_pool1d, torch.max_pool1d, family="arguments", when=lambda call: is_dynamic(call.input))
def _max_pool1d(input: Tensor, *args: Any, return_indices: bool = False, **options: Any) -> Tensor:
    """The spelling with no indices reads the sizes as plain numbers. Indices that nothing reads are not computed."""
    options = {name: value for name, value in options.items() if value is not None}
    return torch.max_pool1d_with_indices(input, *args, **options)[0]


def _output_sizes(x: Tensor, output_size: Any, axes: int) -> list[int]:
    sizes = output_size if isinstance(output_size, Sequence) else [output_size] * axes
    return [own if size is None else size for size, own in zip(sizes, x.shape[-axes:], strict=True)]


@traced_as(torch.adaptive_avg_pool1d, family="arguments", when=has_symbolic_number)
def _adaptive_average(input: Tensor, output_size: Any) -> Tensor:
    """Unlike that for two axes, the schema says `int`."""
    return F.adaptive_avg_pool2d(input.unsqueeze(-2), (1, _output_sizes(input, output_size, 1)[0])).squeeze(-2)


@traced_as(
    F.interpolate,
    family="arguments",
    when=lambda call: call.options.get("mode") == "area" and call.input.ndim == 3 and is_dynamic(call.input),
)
def _area(input: Tensor, size: Any = None, scale_factor: Any = None, **options: Any) -> Tensor:
    """Along one axis it calls `adaptive_avg_pool1d`, out of our reach."""
    size, scale_factor = (x if x is None else [1, *_output_sizes(input, x, 1)] for x in (size, scale_factor))
    return F.interpolate(input.unsqueeze(2), size, scale_factor, **options).squeeze(2)


def _enter_adaptive_maximum(axes: int, plain: Any, with_indices: Any) -> None:
    """The schemas say `int`, which would fix an output size that follows the input's."""

    def is_free(call: Call) -> bool:
        return is_dynamic(call.input) and is_symbolic(*_output_sizes(call.input, call.output_size, axes))

    @traced_as(with_indices, family="arguments", when=is_free)
    def both(input: Tensor, output_size: Any, return_indices: bool = False) -> tuple[Tensor, Tensor]:
        return adaptive_maximum(input, _output_sizes(input, output_size, axes))

    @traced_as(plain, family="arguments", when=is_free)
    def values(input: Tensor, output_size: Any, return_indices: bool = False) -> Tensor:
        return both(input, output_size)[0]


_enter_adaptive_maximum(1, F.adaptive_max_pool1d, F.adaptive_max_pool1d_with_indices)
_enter_adaptive_maximum(2, F.adaptive_max_pool2d, F.adaptive_max_pool2d_with_indices)
_enter_adaptive_maximum(3, F.adaptive_max_pool3d, F.adaptive_max_pool3d_with_indices)


def _through_its_vec_form(packet: Any) -> None:
    """While it traces, torch replaces the plain overload by a formula that rounds bytes otherwise than eager."""

    @traced_as(packet, packet.default, family="arguments", when=lambda call: call.self.dtype == torch.uint8)
    def resize(
        self: Tensor, output_size: Any, align_corners: bool, scales_h: Any = None, scales_w: Any = None
    ) -> Tensor:
        scales = [scales_h, scales_w]
        if scales == [None, None]:
            return packet.vec(self, output_size, align_corners, None)
        result = None if None in scales else packet.vec(self, None, align_corners, scales)
        if result is None or list(result.shape[2:]) != [*output_size]:
            cause = "the scales of a uint8 image do not give its `output_size`"
            raise RefusedError(cause, "call `interpolate`, or convert the image to float").at(str(packet), None)
        return result


for _packet in (torch.ops.aten.upsample_bilinear2d, torch.ops.aten.upsample_bicubic2d):
    _through_its_vec_form(_packet)
