"""`nn.RNN`, `nn.GRU` and `nn.LSTM` as one op for each layer. torch traces them a step at a time."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from faithful_ops.frontend import private
from faithful_ops.ops.recurrent.packing import packed, padded
from faithful_ops.registry import own_op, traced_as

_CELLS = ("rnn_tanh", "rnn_relu", "gru", "lstm")


def _layer(
    x: Tensor, h: Tensor, c: Tensor | None, weights: list[Tensor], lengths: Tensor | None, cell: str, has_biases: bool
) -> tuple[Tensor, Tensor, Tensor]:
    run, state, options = getattr(torch, cell), h if c is None else (h, c), (has_biases, 1, 0.0, False, len(h) == 2)
    if lengths is None:
        y, *last = run(x, state, weights, *options, False)
    else:
        sequence = pack_padded_sequence(x, lengths.cpu())
        data, *last = run(sequence.data, sequence.batch_sizes, state, weights, *options)
        y = pad_packed_sequence(sequence._replace(data=data), total_length=len(x))[0]
    return y.contiguous(), last[0], last[-1].clone()


@own_op(
    "recurrent(Tensor x, Tensor h, Tensor? c, Tensor[] weights, Tensor? lengths, str cell, bool has_biases) "
    "-> (Tensor, Tensor, Tensor)",
    eager=_layer,
)
def _traced_layer(x: Tensor, h: Tensor, c: Tensor | None, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Time is x's first axis, and direction that of the states. Without a cell state, the third result is h again."""
    y = x.new_empty((*x.shape[:2], h.shape[0] * h.shape[2]))
    return y, h.new_empty(h.shape), h.new_empty((h if c is None else c).shape)


def _stack(
    cell: str,
    x: Tensor,
    lengths: Tensor | None,
    state: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    states = [state] if isinstance(state, Tensor) else list(state)
    count, directions, finals = len(weights) // layers, 1 + bidirectional, []
    for layer in range(layers):
        if layer and dropout and train:
            x = torch.dropout(x, dropout, True)
        h, c, *_ = [s.narrow(0, layer * directions, directions) if layers > 1 else s for s in states] + [None]
        own = [weight.to(x.dtype) for weight in weights[layer * count : (layer + 1) * count]]
        x, *last = torch.ops.faithful_ops.recurrent(x, h, c, own, lengths, cell, has_biases)
        finals.append(last[: len(states)])
    return x, *(torch.cat(parts) if layers > 1 else parts[0] for parts in zip(*finals, strict=True))


def recurrent(cell: str, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    # The overload for packed sequences has the batch sizes after x, and no `batch_first` at the end.
    if isinstance(args[2], Sequence):
        batch_sizes, state, *options = args
        rows, lengths = padded(x, batch_sizes, (state if isinstance(state, Tensor) else state[0]).shape[1])
        y, *finals = _stack(cell, rows, lengths, state, *options)
        return packed(y, lengths, x.shape[0]), *finals
    *options, batch_first = args
    y, *finals = _stack(cell, x.transpose(0, 1) if batch_first else x, None, *options)
    return y.transpose(0, 1) if batch_first else y, *finals


@contextlib.contextmanager
def fresh_dispatch() -> Iterator[None]:
    """torch swaps these ops' kernels while it traces, but keeps the ones that it has cached, for every later export."""
    caches = [private.cached_kernels(op) for op in (torch.ops.aten.gru.input, torch.ops.aten.lstm.input)]
    with contextlib.ExitStack() as after:
        for cache in caches:
            cache.clear()
            after.callback(cache.clear)
        yield


def _put_back(attributes: dict[str, Any], layer: torch.nn.Module, *_: Any) -> None:
    vars(layer).update(attributes)


@contextlib.contextmanager
def steady_weights(model: Any) -> Iterator[None]:
    """A layer keeps a list of the weights that it last ran with. torch 2.7 gives up a trace that changes the list."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    with contextlib.ExitStack() as after:
        for layer in (module for module in modules if isinstance(module, torch.nn.RNNBase)):
            before = {name: value for name, value in vars(layer).items() if name.startswith("_flat_weight")}
            after.enter_context(layer.register_forward_hook(functools.partial(_put_back, before)))
        yield


for _cell in _CELLS:
    traced_as(getattr(torch, _cell), family="arguments", when=lambda call: not call.x.is_complex())(
        functools.partial(recurrent, _cell)
    )
