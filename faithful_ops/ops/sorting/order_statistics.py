"""Order statistics.

A NaN sorts after every number. Equal items keep their order, which decides the index that is returned.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from faithful_ops.onnx.context import context
from faithful_ops.ops.entries import missing
from faithful_ops.ops.tensors import comparable, count, extreme, is_empty, positions, previous, without_nan

aten = torch.ops.aten

Found = tuple[Tensor, Tensor]


def _along_rows(find: Callable[[Tensor], Found], self: Tensor, dim: int, keepdim: bool) -> Found:
    """`find` gives a value and an index for each row, on a last axis of length 1."""
    if self.ndim == 0 or is_empty(self):
        values, indices = context().traced_results()
        return self.new_zeros(values.shape) if self.ndim else self, self.new_zeros(indices.shape, dtype=torch.int64)
    value, index = (x.movedim(-1, dim) if keepdim else x[..., 0] for x in find(comparable(self).movedim(dim, -1)))
    return value.to(self.dtype), index


def _smallest(rows: Tensor, k: int, *, in_order: bool) -> Tensor:
    return without_nan(rows).topk(k, largest=False, sorted=in_order).values


def _kth_smallest(rows: Tensor, k: int) -> Tensor:
    """A selection without a sort, which takes linear time."""
    return _smallest(rows, k, in_order=False).amax(-1, keepdim=True)


def _nan_where(condition: Tensor, x: Tensor) -> Tensor:
    return torch.where(condition, torch.nan, x) if x.is_floating_point() else x


def _equal(rows: Tensor, value: Tensor) -> Tensor:
    return (rows == value) | ((rows != rows) & (value != value))


def _index_of(rows: Tensor, value: Tensor, rank: Tensor | int) -> Tensor:
    """Where the item lies that has this value and that a stable sort puts at `rank`. Rank 0 finds the first one."""
    before = count((rows < value) | ((rows == rows) & (value != value)), -1)
    return count(_equal(rows, value).cumsum(-1) <= (rank - before).clamp(min=0), -1)


def _median(rows: Tensor, length: int, skips_nan: bool) -> Found:
    """The lower of the middle two. `rows` may go on after `length` with items that sort last."""
    numbers, half = length - count(rows != rows, -1), torch.sym_max(length + 1, 2) // 2
    if skips_nan and rows.is_floating_point():
        rank = (numbers - 1).clamp(min=0) // 2
        value = _nan_where(numbers == 0, _smallest(rows, half, in_order=True).gather(-1, rank))
    else:
        rank = (numbers == length).long() * (half - 1)
        value = _nan_where((numbers < length) | (numbers == 0), _kth_smallest(rows, half))
    return value, _index_of(rows, value, rank)


@missing("median.dim nanmedian.dim", bound="exact")
def median_along(self: Tensor, dim: int, keepdim: bool = False) -> Found:
    skips_nan = context().op is aten.nanmedian.dim
    return _along_rows(lambda rows: _median(rows, rows.shape[-1], skips_nan), self, dim, keepdim)


@missing("median nanmedian", bound="exact")
def median(self: Tensor) -> Tensor:
    items = comparable(self).flatten()
    # One more item leaves something to select from when the input is empty, and then the result is NaN.
    padded = torch.cat([items, items.new_full((1,), extreme(items.dtype, largest=True))])
    return _median(padded, items.shape[0], context().op is aten.nanmedian.default)[0][0].to(self.dtype)


@missing("kthvalue", bound="exact")
def kthvalue(self: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Found:
    def find(rows: Tensor) -> Found:
        value = _nan_where(count(rows == rows, -1) < k, _kth_smallest(rows, k))
        return value, _index_of(rows, value, k - 1)

    return _along_rows(find, self, dim, keepdim)


@missing("mode", bound="exact")
def mode(self: Tensor, dim: int = -1, keepdim: bool = False) -> Found:
    """The smallest of the commonest values, and the last place where it is."""

    def find(rows: Tensor) -> Found:
        places, length = positions(rows, -1), rows.shape[-1]
        ordered = _nan_where(places >= count(rows == rows, -1), without_nan(rows).sort().values)
        runs = ((ordered != previous(ordered, -1)) & (places > 0)).cumsum(-1)
        lengths = torch.zeros_like(runs).scatter_add(-1, runs, torch.ones_like(runs)).gather(-1, runs)
        first = torch.where(lengths == lengths.amax(-1, keepdim=True), places, length).amin(-1, keepdim=True)
        value = ordered.gather(-1, first)
        return value, (_equal(rows, value).long() * places).amax(-1, keepdim=True)

    return _along_rows(find, self, dim, keepdim)


@missing("fmax fmin", bound="exact", takes_half=True)
def extreme_of_numbers(self: Tensor, other: Tensor) -> Tensor:
    dtype = context().result_dtype
    a, b = comparable(self.to(dtype)), comparable(other.to(dtype))
    beats = b > a if context().op is aten.fmax.default else b < a
    return torch.where(beats | (a != a), b, a).to(dtype)
