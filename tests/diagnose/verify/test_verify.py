import copy
import math
import threading

import onnx
import pytest
import torch
from torch import nn

import faithful_ops
from faithful_ops.diagnose import runtime
from faithful_ops.diagnose.runtime import CUDA
from tests.conftest import why_no_cuda
from tests.diagnose import models
from tests.diagnose.models import Apply, line_of
from tests.versions import float64_transposes_load

AUTO = torch.export.Dim.AUTO


@pytest.mark.parametrize(
    ("build", "ops", "marker"),
    [
        (models.stft, ("aten::stft", "aten::_fft_r2c"), "stft"),
        (models.epsilon, ("aten::add.Tensor",), "epsilon"),
        (models.tiny_scalar, ("aten::mul.Tensor",), "scalar"),
        (models.ordinary_scalar, ("aten::mul.Tensor",), "scalar"),
    ],
)
def test_a_buried_fault_is_named_and_the_overrides_mend_it(build, ops, marker, provider):
    model, args = build()
    stock = faithful_ops.verify(model, args, only=[])
    assert not stock.ok
    assert stock.fault.op in ops
    assert stock.fault.place.module == "middle.suspect"
    assert stock.fault.place.source.endswith(line_of(marker))
    with pytest.raises(AssertionError, match=line_of(marker)):
        stock.raise_on_failure()

    ours = faithful_ops.verify(model, args, providers=provider)
    ours.raise_on_failure()
    assert [(run.provider, run.optimized) for run in ours.runs] == [(provider, True), (provider, False)]
    assert ours.fault is None


def test_a_fault_that_the_later_layers_dilute_is_still_found():
    class Diluted(models.Spectrum):
        def forward(self, x):
            return super().forward(x) + 100

    report = faithful_ops.verify(Diluted().eval(), (torch.randn(2, 1600),), only=[])
    assert report.fault.place.source.endswith(line_of("stft"))


def test_an_earlier_inaccuracy_that_does_not_matter_is_not_blamed():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.harmless, self.harmful = models.Spectrum(), models.Normalise()

        def forward(self, x):
            return self.harmless(x).mean() * 1e-4 + self.harmful(x)

    report = faithful_ops.verify(Two().eval(), (torch.randn(2, 1600),), only=[])
    assert [step.place.module for step in report.steps if step.problem] == ["harmless", "harmful"]
    assert report.fault.place.module == "harmful"


def test_sums_that_cancel_raise_no_false_alarm():
    """Among 100 single values, eager's own error is sometimes next to nothing."""
    model = nn.Linear(512, 1).eval()
    report = faithful_ops.verify(model, torch.randn(512), more_inputs=list(torch.randn(100, 512)))
    report.raise_on_failure()
    assert len(report.runs) == 202


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_transformer_raises_no_false_alarm(dtype):
    model = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval().to(dtype)
    report = faithful_ops.verify(model, torch.randn(2, 20, 32).to(dtype))
    report.raise_on_failure()
    assert report.steps


def test_float64_has_no_wider_run_and_is_judged_all_the_same():
    x = torch.randn(8, 400, dtype=torch.float64)
    with float64_transposes_load():
        faithful_ops.verify(Apply(lambda x: torch.fft.rfft(x).real @ x.T[:201]), x, every_op=True).raise_on_failure()
    report = faithful_ops.verify(Apply(lambda x: (x @ x.T * 0.1).tanh()), x, only=[])
    assert report.fault.op == "aten::mul.Tensor"


@pytest.mark.parametrize("reference", ["opmath", "cpu"])
def test_half_scalars_are_judged_by_the_chosen_reference(reference):
    model, x = Apply(lambda x: ((x + 0.1).sub_(0.3), (x - torch.inf) ** 0.5)), torch.randn(64, 64).half()
    report = faithful_ops.verify(model, x, reference=reference, rtol=0, atol=0)
    report.raise_on_failure()
    assert any("opmath" in note for note in report.notes) == (reference == "opmath")


def test_a_tolerance_overrides_the_verdict_either_way():
    model, args = models.stft()
    assert faithful_ops.verify(model, args, only=[], atol=1e-3).ok
    strict = faithful_ops.verify(model, args, rtol=0)
    assert not strict.ok
    assert strict.fault is None
    with pytest.raises(ValueError, match="zero or more"):
        faithful_ops.verify(model, args, rtol=math.nan)


def test_nested_keyword_complex_and_bfloat16_values():
    class Nested(nn.Module):
        def forward(self, batch, *, gain, twice=False):
            signal, mask = batch["pair"]
            return {"z": [torch.fft.rfft(signal) * mask], "half": batch["half"] * gain * (1 + twice)}

    def batch():
        return {"pair": (torch.randn(3, 16), torch.randn(3, 9, dtype=torch.cfloat)), "half": torch.randn(5).bfloat16()}

    gain, reordered = torch.randn(5).bfloat16(), dict(reversed(batch().items()))
    more = [(batch(),), ((reordered,), {"gain": -gain}), {"gain": gain, "batch": batch()}]
    report = faithful_ops.verify(Nested().eval(), (batch(),), {"twice": True, "gain": gain}, more_inputs=more)
    report.raise_on_failure()
    assert len(report.runs) == 8
    described = [(output.name, output.dtype, output.shape) for output in report.runs[0].outputs]
    assert described == [("output['z'][0]", "complex64", (3, 9)), ("output['half']", "bfloat16", (5,))]
    with pytest.raises(ValueError, match=r"more_inputs\[0\] does not have the example's inputs"):
        faithful_ops.verify(Nested(), (batch(),), {"gain": gain}, more_inputs=[(gain, gain)])


def test_the_model_the_inputs_and_the_process_are_left_as_they_were():
    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.lock, self.calls, self.log = nn.Linear(8, 8), threading.Lock(), 0, {"state": "new"}
            self.register_buffer("total", torch.zeros(8))

        def forward(self, x):
            self.calls += 1
            self.log["state"] = "called"
            self.total += 1
            return self.linear(x.mul_(2)) * 1.000005

    model, x = Restless().eval(), torch.randn(64, 8)
    state, before, weight, rng = (
        copy.deepcopy(model.state_dict()),
        x.clone(),
        model.linear.weight,
        torch.get_rng_state(),
    )
    faithful_ops.check(model, x)
    assert faithful_ops.verify(model, x, only=[], timing=True).fault.op == "aten::mul.Tensor"
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), (state, before, rng), rtol=0, atol=0)
    assert (model.calls, model.log, torch.get_default_dtype()) == (0, {"state": "new"}, torch.float32)
    assert model.linear.weight is weight
    assert "faithful_ops.version" not in torch.onnx.export(model.linear, (x,), dynamo=True).model.metadata_props


def test_a_fault_that_only_another_size_shows():
    model = Apply(lambda x: torch.view_as_real(torch.fft.rfft(x)))
    options = {"dynamic_shapes": ({1: AUTO},), "only": [], "other_sizes": False}
    alone = faithful_ops.verify(model, torch.randn(4, 64), **options)
    assert alone.ok
    report = faithful_ops.verify(model, torch.randn(4, 64), more_inputs=[torch.randn(4, 400)], **options)
    assert {run.input for run in report.runs if not run.ok} == {"more_inputs[0]"}
    assert report.fault.op == "aten::_fft_r2c"


def test_an_input_that_the_file_cannot_take_says_why():
    report = faithful_ops.verify(nn.ReLU().eval(), torch.randn(4), more_inputs=[torch.randn(5)])
    assert not report.ok
    assert "fixes axis 0 of input at 4, and this input has 5" in report.runs[1].error


def test_a_branch_that_tracing_fixed_is_not_blamed_on_an_op():
    class Switch(nn.Module):
        def forward(self, x, double):
            return x * 2 if double else x

    x = torch.randn(4)
    report = faithful_ops.verify(Switch().eval(), (x, True), more_inputs=[(x, False)])
    assert (report.ok, report.fault) == (False, None)
    assert "trace" in report.notes[0]


def test_a_given_file_is_judged_as_it_is(tmp_path):
    model, args = models.epsilon()
    path = tmp_path / "model.onnx"
    names = {"input_names": ["in"], "output_names": ["out"]}
    program = torch.onnx.export(model, args, path, dynamo=True, dynamic_shapes=({0: "batch"},), **names)
    for given in (program, str(path)):
        assert faithful_ops.verify(model, args, program=given).fault.place.source.endswith(line_of("epsilon"))

    faithful_ops.export(model, args, path)
    assert faithful_ops.verify(model, args, program=onnx.load(path)).ok


def test_a_file_that_does_not_load_or_export_is_a_failed_report():
    report = faithful_ops.verify(Apply(lambda x: x.T.cos()), torch.randn(3, 3).bfloat16(), only=[])
    assert all("Cos" in run.error for run in report.runs)
    assert report.fault.op == "aten::cos"
    report = faithful_ops.verify(models.Inner().eval(), torch.randn(3))
    assert not report.ok
    assert "mystery" in report.error


def test_a_file_that_may_crash_the_runtime_does_not_end_the_process():
    text = """<ir_version: 9, opset_import: ["": 18]> g (float16[4, 2, 3] x) => (float[2, 3, 1] y)
    <float[4, 1] w = {1, 1, 1, 1}> { t = Transpose<perm = [1, 2, 0]>(x) c = Cast<to = 1>(t) y = MatMul(c, w) }"""
    model = Apply(lambda x: x.permute(1, 2, 0).float() @ torch.ones(4, 1))
    optimised, plain = faithful_ops.verify(
        model, torch.randn(4, 2, 3).half(), program=onnx.parser.parse_model(text)
    ).runs
    assert plain.ok
    assert optimised.ok or "crashes when it loads" in optimised.error  # a later release may mend it


def test_loops_and_branches_are_cut_out_whole():
    class Bags(nn.Module):
        def __init__(self):
            super().__init__()
            self.bag = nn.EmbeddingBag(10, 8, mode="sum")

        def forward(self, indices, offsets):
            x = self.bag(indices, offsets).sin()
            return torch.cond(x.sum() > 0, torch.cos, torch.exp, (x,))

    args = torch.randint(10, (20,)), torch.tensor([0, 3, 3, 9])
    report = faithful_ops.verify(Bags().eval(), args, dynamic_shapes=({0: AUTO}, None), every_op=True)
    report.raise_on_failure()
    assert any("embedding_bag" in step.op for step in report.steps)
    assert report.steps[-1].op == "cond"
    assert max(step.error for step in report.steps) < 1e-6


def test_a_random_model_says_so():
    report = faithful_ops.verify(nn.Dropout(), torch.randn(100))
    assert not report.ok
    assert "eval()" in report.notes[0]


def test_the_stock_file_is_compared_and_timed_but_has_no_say():
    report = faithful_ops.verify(*models.epsilon(), compare_stock=True, timing=True)
    assert report.ok
    assert [run.ok for run in report.stock] == [False, False]
    assert [timing.name for timing in report.timings] == ["eager", "stock on CPU", "this file on CPU"]
    assert all(timing.milliseconds > 0 for timing in report.timings)


def test_the_target_is_recorded_and_read_back():
    model, args = models.epsilon()
    assert faithful_ops.verify(model, args, target="webgpu").target == "webgpu"
    file = faithful_ops.export(model, args, target="cuda", verbose=False).model_proto
    assert faithful_ops.verify(model, args, program=file).target == "cuda"
    # The first release recorded no target, and had three families fewer.
    families = "embedding_bag,fft,complex,arithmetic,rounding,optimizer,math,arguments"
    onnx.helper.set_model_props(file, {"faithful_ops.families": families, "faithful_ops.reference": "opmath"})
    report = faithful_ops.verify(model, args, program=file, every_op=True)
    assert (report.ok, report.target, report.notes) == (True, "cpu", ())
    assert report.steps


def test_a_providers_default_settings_are_reported_and_have_no_say(monkeypatch):
    """A stand-in for CUDA: the CPU provider, with its results cut to 11 bits under the default settings."""

    class Coarse(runtime.Runner):
        def __init__(self, model, provider, default_settings=False, **options):
            super().__init__(model, **options)
            self.dtype = torch.float16 if default_settings else torch.float32

        def __call__(self, inputs):
            return [x.to(self.dtype).float() for x in super().__call__(inputs)]

    monkeypatch.setattr(runtime, "Runner", Coarse)
    report = faithful_ops.verify(nn.Linear(8, 8).eval(), torch.randn(4, 8), providers=["cpu", "cuda"])
    assert report.ok
    assert [(run.provider, run.ok) for run in report.default_settings] == [(CUDA, False)]
    assert "use_tf32=0" in report.notes[0]
    assert "With the default settings" in str(report)


@pytest.mark.parametrize("name", ["webgpu", "openvino"])
def test_other_runtimes_are_providers(name):
    try:
        runtime.require(runtime.provider_name(name))
    except RuntimeError as error:
        pytest.skip(str(error))
    model, args = models.epsilon()
    report = faithful_ops.verify(model, args, providers=name, target=name)
    report.raise_on_failure()
    assert {run.provider for run in report.runs} == {runtime.provider_name(name)}
    assert faithful_ops.verify(model, args, providers=name, only=[]).fault.place.source.endswith(line_of("epsilon"))


def test_a_missing_provider_is_an_error():
    for provider in ["NoSuchExecutionProvider", *["cuda", CUDA] * bool(why_no_cuda())]:
        with pytest.raises(RuntimeError, match=r"ExecutionProvider is (missing|installed but did not start)"):
            faithful_ops.verify(nn.ReLU(), torch.ones(1), providers=["cpu", provider])
