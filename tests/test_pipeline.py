"""`lower`, torch's own export and `finish`, and `export` as the same stages after capture."""

import io
import logging
import sys

import onnx
import pytest
import torch
from onnxscript import opset18
from torch import nn, randn

import faithful_ops
from faithful_ops.diagnose.runtime import Runner
from faithful_ops.frontend import private
from tests.cases.embedding_bag import RAGGED, bags, ragged
from tests.harness import ANY, Call, assert_matches, metadata, nodes, op_types
from tests.versions import OLD_TORCH

AUTO = torch.export.Dim.AUTO
HALVES = torch.linspace(-3, 3, 999).half()


def lowered(fn, args, dynamic=None, **options):
    return faithful_ops.lower(torch.export.export(Call(fn), args, dynamic_shapes=dynamic and (dynamic,)), **options)


def translated(program, table=None, optimize=False, **settings):
    table = {**faithful_ops.translation_table(), **(table or {})}
    return torch.onnx.export(
        program, dynamo=True, verbose=False, optimize=optimize, custom_translation_table=table, **settings
    )


def staged(*call, **options):
    model = faithful_ops.finish(translated(lowered(*call, **options))).model_proto
    onnx.checker.check_model(model, full_check=True)
    return model


def torchs_functions():
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(("torch", "onnx")) and module]
    owners = [*modules, *(x for module in modules for x in list(vars(module).values()) if issubclass(type(x), type))]
    return {(id(owner), name): x for owner in owners for name, x in list(vars(owner).items()) if callable(x)}


class Filter(nn.Module):
    def __init__(self):
        super().__init__()
        self.response = nn.Parameter(randn(9, dtype=torch.complex64))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x) * self.response.conj(), 16)


def branching(x):
    sides = lambda y: torch.fft.irfft(torch.fft.rfft(y) * 2, 400), lambda y: y.log1p() + 1e-8
    return torch.cond(x.mean() > 0.5, *sides, (x,))


def batches(*shape, **options):
    return [(torch.rand(n, *shape, **options),) for n in (3, 5)]


MODELS = {
    "complex weight": lambda: (Filter(), batches(16)),
    "complex ports": lambda: (lambda z: (z * z.conj().exp(), z.abs(), z), batches(4, dtype=torch.complex64)),
    "several results": lambda: (lambda a: torch.linalg.slogdet(a + 4 * torch.eye(3)), batches(3, 3)),
    "branch": lambda: (branching, [(torch.rand(3, 400) + 1,), (torch.rand(5, 400) / 4,)]),
    "sizes from data": lambda: (lambda x: torch.fft.rfft(x[x[:, 0] > 0.1]), batches(8)),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_stages_give_eagers_values(name):
    fn, inputs = MODELS[name]()
    run = Runner(staged(fn, inputs[0], ({0: AUTO},)))
    for args in inputs:
        assert_matches(run(args), fn(*args), 1e-6)


@pytest.mark.parametrize("options", [{}, {"target": "cuda", "reference": "cpu", "skip": "math"}])
def test_the_stages_give_the_file_that_export_gives(options, unmodified_torch):
    def fn(x, w, i, o):
        return torch.add(x * x, x, alpha=0.3).expm1(), torch.fft.irfft(torch.fft.rfft(ragged(mode="mean")(w, i, o)))

    args = HALVES, *bags(RAGGED)
    ours, whole = staged(fn, args, **options), faithful_ops.export(Call(fn), args, verbose=False, **options).model_proto
    assert [node.op_type for node in nodes(ours.graph)] == [node.op_type for node in nodes(whole.graph)]
    assert metadata(ours) == metadata(whole)
    assert metadata(ours)["faithful_ops.target"] == options.get("target", "cpu")
    assert b"lowered_call" not in ours.SerializeToString()
    assert_matches(Runner(ours)(args), Runner(whole)(args))


def test_the_stages_patch_nothing_and_leave_the_program_alone(unmodified_torch, monkeypatch):
    fn, ((x,), _) = MODELS["complex weight"]()
    staged(fn, (x,))  # torch imports parts of itself on first use.
    program, before = torch.export.export(Call(fn), (x,)), torchs_functions()
    code = program.graph_module.code
    monkeypatch.setattr(private, "PATCHED", {})  # Now any patch fails.
    ready = faithful_ops.lower(program)
    for _ in range(2):
        assert_matches(Runner(faithful_ops.finish(translated(ready)).model_proto)([x]), fn(x), 1e-6)
    assert not [name for (owner, name), x in torchs_functions().items() if before.get((owner, name), x) is not x]
    assert program.graph_module.code == code
    assert_matches([ready.module()(x).detach()], fn(x), 1e-6)


def test_capture_patches_few_functions_and_puts_all_back(unmodified_torch):
    def patched_now():
        return {name for name in originals if getattr(private, name) is not originals[name]}

    seen = []
    originals = {name: getattr(private, name) for name in private.PATCHED.keys() - private.PATCHED_IF_IMPORTED.keys()}
    hidden = set(private.uninteresting_files())
    with faithful_ops.register():
        torch.onnx.export(Call(lambda x: seen.append(patched_now()) or -x), (randn(2),), dynamo=True, verbose=False)
        assert patched_now() == set(private.PATCHED_BY_REGISTER)
    assert 0 < len(seen[0] & set(private.PATCHED_IN_CAPTURE)) <= 12
    assert not patched_now()
    assert private.uninteresting_files() == hidden


def test_a_branch_that_torch_recorded_is_guarded():
    def fn(x):
        return x + 1 if x.shape[0] > 4 else x - 1

    run = Runner(staged(fn, (randn(6),), ({0: AUTO},)))
    assert_matches(run([x := randn(9)]), fn(x))
    with pytest.raises(Exception, match="This file needs"):
        run([randn(3)])


@pytest.mark.parametrize("told", [True, False], ids=["lower knows", "only torch knows"])
def test_the_users_own_translation_wins(told):
    table = {torch.ops.aten.mul.Tensor: lambda self, other: opset18.Sub(self, other)}
    args = randn(4), randn(4)
    program = lowered(torch.mul, args, custom_translation_table=table if told else None)
    assert op_types(faithful_ops.finish(translated(program, table)).model_proto) == {"Sub"}


@pytest.mark.parametrize(("for_lower", "for_torch"), [(None, 18), (None, 21), (21, 21), (16, None)])
def test_opsets(for_lower, for_torch):
    fn, x = lambda x: nn.functional.gelu(x) * 0.1, randn(8)
    result = faithful_ops.finish(translated(lowered(fn, (x,), opset_version=for_lower), opset_version=for_torch))
    assert result.model.opset_imports[""] == (for_torch or for_lower)
    assert_matches(Runner(result.model_proto)([x]), fn(x), 1e-6)


def test_each_wrong_use_is_named():
    program = lowered(torch.sin, (randn(2),))
    with pytest.raises(TypeError, match=r"torch\.export\.export"):
        faithful_ops.lower(nn.ReLU())
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"translation_table\(\)"):
        torch.onnx.export(program, dynamo=True, verbose=False)
    with pytest.raises(ValueError, match="optimize=False"):
        faithful_ops.finish(translated(program, optimize=True))
    with pytest.raises(ValueError, match=r"from faithful_ops\.lower"):
        faithful_ops.finish(translated(torch.export.export(nn.ReLU(), (randn(2),))))
    with pytest.raises(ValueError, match="once"):
        faithful_ops.finish(faithful_ops.finish(translated(program)))


def test_the_stages_work_while_registered():
    faithful_ops.register(only=[])
    assert_matches(Runner(staged(lambda x: x * 0.1, (HALVES,)))([HALVES]), HALVES * 0.1)


class Epsilons(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("held", torch.tensor(1e-9))

    def forward(self, x):
        return x + 1e-8, 1e-12 + x, x - 1e-9, x + self.held, x * 1.000001, x / 0.999999, x.double() + 1e-20


@pytest.mark.parametrize("is_lowered", [False, True])
def test_the_table_keeps_small_constants_under_the_stock_optimiser(is_lowered):
    model, x = Epsilons().eval(), 1e-8 * randn(16)
    program = torch.export.export(model, (x,))
    result = translated(faithful_ops.lower(program) if is_lowered else program, optimize=True)
    assert_matches(Runner(result.model_proto)([x]), model(x))


def test_export_takes_torchs_arguments(tmp_path, caplog, unmodified_torch):
    class Named(nn.Module):
        def forward(self, x, scale):
            return x, x * scale

    args, file = (randn(3, 2), {"scale": randn(3, 2)}), io.BytesIO()
    settings = {"input_names": ["a", "b"], "output_names": ["same", "scaled"], "verbose": False}
    settings["dynamic_axes"] = {"a": {0: "n"}, "b": {0: "n"}}
    with pytest.warns(UserWarning, match="training mode"), caplog.at_level(logging.WARNING, "torch.onnx"):
        faithful_ops.export(Named(), args, file, verify=True, report=True, artifacts_dir=tmp_path, **settings)
    graph = onnx.load_from_string(file.getvalue()).graph
    assert [port.name for port in (*graph.input, *graph.output)] == ["a", "b", "same", "scaled"]
    names = {port.type.tensor_type.shape.dim[0].dim_param for port in (*graph.input, *graph.output)}
    assert all(names) if OLD_TORCH else names == {"n"}  # Old torch drops the names in `dynamic_axes`.
    assert "differs" not in caplog.text and "verified" not in caplog.text
    assert len(list(tmp_path.glob("*.md"))) == 1
    with pytest.raises(TypeError, match="dynamic_shape"):
        faithful_ops.export(Named().eval(), args, dynamic_shape=({0: ANY},))


def test_a_failed_trace_leaves_a_report(tmp_path):
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"trace the model\. ZeroDivisionError"):
        faithful_ops.export(Call(lambda x: 1 / 0), (randn(2),), report=True, artifacts_dir=tmp_path, verbose=False)
    (report,) = tmp_path.glob("*.md")
    assert "test_pipeline.py" in report.read_text("utf-8")


def test_the_model_can_tell_that_it_is_being_exported_as_with_stock():
    seen = []
    model = Call(lambda x: seen.append(torch.onnx.is_in_onnx_export()) or -x)
    torch.onnx.export(model, (randn(2),), dynamo=True, verbose=False)
    faithful_ops.export(model, (randn(2),), verbose=False)
    assert seen[0] == seen[-1]
