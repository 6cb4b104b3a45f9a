"""The pass that replaces complex nodes: its borders, its refusals, and what it leaves alone."""

import inspect

import onnx
import pytest
import torch
from onnxscript import opset18 as op

import faithful_ops
from faithful_ops.diagnose.runtime import Runner
from tests.harness import ANY, Call, assert_matches, export, metadata, nodes, runners


def z(*shape):
    return torch.randn(shape, dtype=torch.complex64)


class Weights(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(z(3, 4))
        self.register_buffer("conjugated", z(4).conj())
        self.register_buffer("negated", z(4).conj().imag, persistent=False)
        self.constant = z(3, 1).conj()

    def forward(self, x):
        out = torch.zeros(3, 5, dtype=x.dtype)
        out[:, 1:] = x * self.weight * self.conjugated + self.constant * self.negated + torch.tensor([2j]).conj()
        return out, self.conjugated.imag, self.weight


def test_weights_that_need_grad_or_are_lazy_conjugates(provider):
    model, x = Weights().eval(), z(3, 4).conj()
    program = faithful_ops.export(model, (x,), verbose=False)
    for run in runners(program.model_proto, provider):
        assert_matches(run([x]), model(x), 1e-6)
    assert model.conjugated.is_conj() and model.constant.is_conj() and model.weight.requires_grad


def test_a_changed_input_or_buffer_is_read_after_the_change(provider):
    class Running(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("state", torch.full((4,), 1 + 2j))

        def forward(self, x):
            x.mul_(1j)
            self.state[:2] += x[:2]
            return self.state * x

    x = z(4)
    program = faithful_ops.export(Running().eval(), (x.clone(),), verbose=False)
    for run in runners(program.model_proto, provider):
        eager, (first,) = Running(), faithful_ops.initial_state(program).values()
        assert_matches(run([x, torch.from_numpy(first)]), (eager(x.clone()), eager.state), 1e-6)


def test_inputs_and_outputs_are_pairs_under_the_stock_names():
    def signature(model):
        return [(v.name, v.type) for v in (*model.graph.input, *model.graph.output)]

    call = lambda a, b: (a * b, a.abs()), (z(3, 4), z(3, 4))
    assert signature(export(*call)) == signature(export(*call, stock=True))


def test_recorded_shapes_are_the_ones_that_run():
    def fn(x):
        spectrum = torch.fft.rfft(x)
        return torch.fft.irfft(torch.cat([spectrum[:, 1:].conj(), spectrum * 1j], -1)), spectrum.mT.reshape(-1)

    batch, length = torch.export.Dim("batch", max=99), torch.export.Dim("length", min=4)
    model = export(fn, (torch.randn(3, 16),), ({0: batch, 1: 2 * length},))
    model.graph.output.extend(v for v in model.graph.value_info if v.name in {n.output[0] for n in model.graph.node})
    x = torch.randn(5, 22)
    results = Runner(model, optimize=False)([x])
    assert_matches(results[:2], fn(x), 1e-6)
    sizes = {}
    for value, result in zip(model.graph.output, results, strict=True):
        if value.type.tensor_type.HasField("shape"):
            for dim, size in zip(value.type.tensor_type.shape.dim, result.shape, strict=True):
                assert size == (sizes.setdefault(dim.dim_param, size) if dim.dim_param else dim.dim_value or size)
    assert len(sizes) > 2


def test_parts_stay_apart_between_elementwise_ops():
    model = export(lambda a, b: ((a * b + a) * 2j).conj()[1:] / b[1:], (z(3, 4), z(3, 4)))
    kinds = [node.op_type for node in nodes(model.graph)]
    assert (kinds.count("Split"), kinds.count("Concat")) == (3, 1)


def test_a_real_graph_is_untouched():
    call = lambda x: (x.cumsum(0).view(-1), x.mT.reshape(-1)), (torch.randn(3, 4),)
    ours, without = (export(*call, optimize=False, skip=skip) for skip in ((), "complex"))
    assert onnx.printer.to_text(ours.graph) == onnx.printer.to_text(without.graph)


def test_skipping_the_family_leaves_complex_ops_to_the_stock_exporter():
    assert "aten::exp" in metadata(export(torch.exp, (z(3),)))["faithful_ops.overridden"]
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"aten\.exp"):
        export(torch.exp, (z(3),), skip="complex")


def test_the_users_own_translation_wins():
    def swapped(real, imag):
        return op.Concat(op.Unsqueeze(imag, [-1]), op.Unsqueeze(real, [-1]), axis=-1)

    a, b = torch.randn(2, 3)
    table = {torch.ops.aten.complex.default: swapped}
    program = faithful_ops.export(Call(lambda a, b: torch.complex(a, b) * 2), (a, b), custom_translation_table=table)
    assert_matches(Runner(program.model_proto)([a, b]), torch.complex(b, a) * 2)


def test_new_nodes_keep_the_users_line():
    def fn(x):
        return x.exp()

    (exp, *_) = (node for node in export(fn, (z(3),)).graph.node if node.op_type == "Exp")
    assert "harness.py" in metadata(exp)["pkg.torch.onnx.stack_trace"]


class Refused(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x * 2)


@pytest.mark.parametrize(
    ("fn", "size", "dynamic", "op_name", "way_out"),
    [
        (torch.linalg.eigvals, 3, None, "linalg_eig", "run it outside"),
        (lambda x: x.logcumsumexp(0), 3, ({0: ANY},), "logcumsumexp", "fixed size"),
        (lambda x: x.view(torch.float64), 3, None, "view.dtype", r"\.to\(\)"),
        (lambda x: x.mT.as_strided((2,), (1,)), 3, None, "as_strided", "clone it"),
    ],
)
def test_a_refusal_names_the_op_the_line_and_the_way_out(fn, size, dynamic, op_name, way_out):
    line = inspect.getsourcelines(Refused.forward)[1] + 1
    with pytest.raises(torch.onnx.OnnxExporterError, match=rf"{op_name} at \S*test_complex.py:{line}: .*{way_out}"):
        faithful_ops.export(Refused(fn).eval(), (z(size, size),), dynamic_shapes=dynamic, verbose=False)


def test_the_file_passes_the_checker_without_the_optimiser():
    model = export(lambda x: (x.mH @ x).angle(), (z(3, 4),), optimize=False)
    onnx.checker.check_model(model, full_check=True)
