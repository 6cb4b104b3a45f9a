"""Packed sequences whose lengths are data. torch's own code reads the lengths as Python numbers."""

import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_packed_sequence
from torch.utils.weak import WeakIdKeyDictionary

from faithful_ops.registry import Call, traced_as

_BATCHES = WeakIdKeyDictionary()
"""For each traced `batch_sizes`, its first item as a size: the number of sequences."""
_FORWARDS = (torch.nn.RNN.forward, torch.nn.GRU.forward, torch.nn.LSTM.forward)
_EXPECTATIONS = (torch.nn.RNNBase.get_expected_hidden_size, torch.nn.LSTM.get_expected_cell_size)
_UNKNOWN = -1
"""What torch's Python code gets for a size that it would turn into a plain number."""


def _count(value: Tensor) -> Any:
    number = value.item()
    torch._check(number >= 1)
    return number


def batch_of(batch_sizes: Tensor) -> Any:
    if batch_sizes not in _BATCHES:
        _BATCHES[batch_sizes] = _count(batch_sizes.select(0, 0))
    return _BATCHES[batch_sizes]


def _live(steps: int, lengths: Tensor) -> Tensor:
    """Whether each sequence has an item at each step."""
    return torch.arange(steps, device=lengths.device).unsqueeze(1) < lengths


def packed(rows: Tensor, lengths: Tensor, total: int) -> Tensor:
    """The items of a time-major batch, step by step. There are `total` of them."""
    places = _live(rows.shape[0], lengths).flatten().nonzero().squeeze(1)
    torch._check(places.shape[0] == total)
    return rows.flatten(0, 1).index_select(0, places.to(rows.device))


def padded(data: Tensor, batch_sizes: Tensor, batch: int, value: float = 0.0) -> tuple[Tensor, Tensor]:
    """The time-major batch, and its sequences' lengths."""
    sequences = torch.arange(batch, device=batch_sizes.device)
    live = sequences < batch_sizes.unsqueeze(1)
    places = torch.where(live, (batch_sizes.cumsum(0) - batch_sizes).unsqueeze(1) + sequences, data.shape[0])
    items = torch.cat([data, data.new_full((1, *data.shape[1:]), value)])
    return items.index_select(0, places.flatten().to(data.device)).view(*live.shape, *data.shape[1:]), live.sum(0)


@traced_as("pack_padded", family="arguments")
def _pack(input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    rows = input.transpose(0, 1) if batch_first else input
    following = torch.cat([lengths[1:], lengths.new_ones(1)])
    ok = (lengths >= following) & (lengths <= rows.shape[0])
    rule = "pack_padded_sequence: the lengths must be positive, in order and within the input"
    lengths = torch.ops.faithful_ops.provided(lengths, ok, rule)
    lengths = lengths.index_select(0, torch.arange(rows.shape[1]))
    live = _live(_count(lengths.select(0, 0)), lengths)
    places, batch_sizes = live.flatten().nonzero().squeeze(1), live.sum(1)
    _BATCHES[batch_sizes] = rows.shape[1]
    return rows.flatten(0, 1).index_select(0, places.to(rows.device)), batch_sizes


@traced_as("pad_packed", family="arguments")
def _pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, total_length: int
) -> tuple[Tensor, Tensor]:
    rows, lengths = padded(data, batch_sizes, batch_of(batch_sizes), value)
    if not isinstance(total_length, int) or total_length > 0:
        steps = torch.arange(rows.shape[0], device=rows.device)
        rule = "pad_packed_sequence: total_length must hold the longest sequence"
        steps = torch.ops.faithful_ops.provided(steps, steps < total_length, rule)
        rows = rows.new_full((total_length, *rows.shape[1:]), value).index_copy(0, steps, rows)
    return rows.transpose(0, 1) if batch_first else rows, lengths


def _is_asked_by(*functions: Callable[..., Any]) -> bool:
    codes = {function.__code__ for function in functions}
    return any(frame.f_code in codes for frame, _ in traceback.walk_stack(sys._getframe()))


def _is_first_batch_size(call: Call) -> bool:
    is_first = isinstance(call.index, int) and call.index == 0 and call.self.dtype == torch.int64
    return is_first and _is_asked_by(*(_FORWARDS if call.self in _BATCHES else _EXPECTATIONS))


@traced_as(Tensor.__getitem__, family="arguments", when=_is_first_batch_size)
def _first_batch_size(self: Tensor, index: int) -> Any:
    """The layers take it for the size of their initial state, and then check that state's size by `int`."""
    return _UNKNOWN if _is_asked_by(*_EXPECTATIONS) else _BATCHES[self]


class _StateShape(tuple[int, ...]):
    def __ne__(self, expected: Any) -> bool:
        return any(wanted is not _UNKNOWN and size != wanted for size, wanted in zip(self, expected, strict=True))


def _is_compared_in_python(call: Call) -> bool:
    if call.dim is None:
        return call.self.ndim == 3 and _is_asked_by(torch.nn.RNNBase.check_hidden_size)
    return call.self in _BATCHES and _is_asked_by(pad_packed_sequence)


@traced_as(Tensor.size, family="arguments", when=_is_compared_in_python)
def _size(self: Tensor, dim: int | None = None) -> Any:
    """A state's shape, or the longest length, which `pad_packed_sequence` hands to `_pad` as `total_length`."""
    return _StateShape(self.shape) if dim is None else _UNKNOWN
