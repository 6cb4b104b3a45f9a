"""Recurrent layers at other batch sizes and lengths. The oracle is the layer in float64."""

import pytest
import torch
from torch import nn, randn, tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import faithful_ops
from tests.harness import Case, check, computed_in, export, exported, op_types, runners

AUTO = torch.export.Dim.AUTO
# Each step rounds a few times, and the gates damp what earlier steps rounded.
TOLERANCE = 3e-6


class Layers(nn.Module):
    def __init__(self, call, *layers):
        super().__init__()
        self.call, self.layers = call, nn.ModuleList(layers)

    def forward(self, *args):
        return [self.call(layer, *args) for layer in self.layers]


def case_of(net, free, example, *others, tol=TOLERANCE):
    return Case("recurrent", None, net.eval(), example, tol, computed_in(torch.float64, net), free, list(others))


def centred(layer, x):
    """What follows the layer reads its output's length."""
    y, state = layer(x)
    return y - y.sum(1, keepdim=True).expand_as(y) / y.shape[1] / 2, state


def test_layers_that_onnx_has(provider):
    both = {"batch_first": True, "bidirectional": True}
    layers = nn.GRU(4, 5, 2, **both), nn.LSTM(4, 5, bias=False, **both), nn.RNN(4, 5, nonlinearity="relu", **both)
    net = Layers(centred, *layers, nn.RNN(4, 3, 2, batch_first=True))
    case = case_of(
        net, ({0: AUTO, 1: AUTO},), (randn(3, 7, 4),), *((randn(n, 11, 4),) for n in (2, 0)), (randn(1, 1, 4),)
    )
    check(case, provider)
    assert op_types(exported(case)) & {"GRU", "LSTM", "RNN", "Loop"} == {"GRU", "LSTM", "RNN"}


def test_float64_and_initial_states():
    def call(layer, x, h):
        return layer(x, (h[..., :2], h) if isinstance(layer, nn.LSTM) else h)

    net = Layers(call, nn.LSTM(4, 5, proj_size=2, bidirectional=True), nn.GRU(4, 5, 2), nn.RNN(4, 5, 2)).double()
    calls = [(randn(steps, n, 4).double(), randn(2, n, 5).double()) for steps, n in ((7, 3), (2, 1), (20, 4))]
    check(case_of(net, ({0: AUTO, 1: AUTO}, {1: AUTO}), *calls, tol=1e-14))


def test_cells_and_unbatched_input():
    net = Layers(lambda layer, x: layer(x), nn.LSTMCell(4, 5), nn.GRUCell(4, 5), nn.RNNCell(4, 5), nn.GRU(4, 5))
    check(case_of(net, ({0: AUTO},), (randn(3, 4),), (randn(1, 4),), (randn(8, 4),)))


def test_packed_sequences():
    def call(layer, x, lengths):
        y, state = layer(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        total = x.shape[1] if isinstance(layer, nn.GRU) else None
        return y.data, y.batch_sizes, pad_packed_sequence(y, True, 2.0, total), state

    net = Layers(call, nn.GRU(4, 3, bidirectional=True), nn.LSTM(4, 5, proj_size=2, bidirectional=True))
    calls = [(randn(len(n), steps, 4), tensor(n)) for steps, n in ((7, [4, 7, 2]), (9, [1, 5]), (1, [1]))]
    case = case_of(net, ({0: AUTO, 1: AUTO}, {0: AUTO}), *calls)
    check(case)
    for run in runners(exported(case)):
        for lengths in ([3, 0], [3, 10]):
            with pytest.raises(Exception, match="lengths must be positive"):
                run([randn(2, 9, 4), tensor(lengths)])


def test_the_graph_does_not_grow_with_the_example():
    layer = nn.LSTM(4, 5, proj_size=2).eval()
    programs = [faithful_ops.export(layer, (randn(steps, 2, 4),), verbose=False) for steps in (3, 5000)]
    assert len({len(program.exported_program.graph.nodes) for program in programs}) == 1


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older versions trace a dynamic length by fixing it")
def test_an_export_without_our_layers_does_not_break_the_next():
    layer, x = nn.GRU(2, 2).eval(), randn(3, 2, 2)
    for only in ([], [], None):
        check(case_of(layer, None, (x,)), model=export(layer, (x,), ({0: AUTO},), only=only))
