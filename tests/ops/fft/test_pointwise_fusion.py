import onnx
import torch
from torch import fft, randn

from faithful_ops.onnx.probes import PROBE
from tests.harness import accurate, check, exported, metadata, nodes, usual_nodes


def test_pointwise_ops_run_inside_the_blocks_and_padding_is_not_made():
    case = accurate("", None, lambda x: (fft.rfft(x, 2048).abs() + 1).log(), randn(192, 1024))
    check(case)
    (choice,) = (node for node in usual_nodes(exported(case).graph) if node.op_type == "If")
    outside = [*exported(case).graph.node, *onnx.helper.get_node_attr_value(choice, "else_branch").node]
    kinds = {node.op_type for node in outside if PROBE not in metadata(node)}
    assert kinds == {"Identity", "If", "Reshape", "Scan", "SequenceEmpty"}


def test_what_is_not_pointwise_on_one_spectrum_keeps_its_meaning():
    def uses(x):
        spectra = (fft.rfft(x * k) for k in range(1, 9))
        pairs = map(torch.view_as_real, spectra)
        return (
            next(pairs).flip(-1).square().sum(-1),
            next(pairs).sum(-1, keepdim=True),
            next(pairs).sum(0),
            next(pairs)[1:, ::2].sum(-1),
            (z := next(spectra))[:, 1:].real * z[:, :-1].imag,
            ((z := next(spectra)).real * 2, z.imag * 3, z.abs()),
            (z := next(spectra)).real * x[:, :101] + z.imag,
            ((z := next(spectra)).abs(), z),
        )

    check(accurate("", None, uses, randn(3, 200)))


def test_a_transform_of_weights_has_no_blocks_so_that_it_can_be_folded():
    class Convolution(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.taps = torch.nn.Parameter(randn(192, 16))

        def forward(self, x):
            return fft.irfft(fft.rfft(x) * fft.rfft(self.taps.tanh(), 1024))

    case = accurate("", None, Convolution(), randn(192, 1024))
    check(case)
    assert [node.op_type for node in nodes(exported(case).graph)].count("Scan") == 2
