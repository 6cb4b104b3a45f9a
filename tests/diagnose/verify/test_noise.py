"""Where PyTorch's own noise is as large as the signal, `verify` must not say that a file holds."""

import json

import onnx
import pytest
import torch

import faithful_ops
from faithful_ops.diagnose.verify.measure import Noise
from tests.diagnose.models import Apply, line_of


class Chaotic(torch.nn.Module):
    def forward(self, x):
        phase = (x * 1e4).cumsum(0) * 1e4
        return phase.sin() * 2  # amplifies


def zeros(count):
    text = f"""<ir_version: 9, opset_import: ["": 18]>
    g (float[{count}] x) => (float[{count}] y) {{ y = Sub(x, x) }}"""
    return onnx.parser.parse_model(text)


def test_a_file_of_zeros_does_not_match_a_chaotic_model():
    model, x = Chaotic().eval(), torch.randn(500)
    report = faithful_ops.verify(model, x, program=zeros(500))
    assert (report.ok, report.verdict, report.fault) == (False, "cannot tell", None)
    assert report.amplifier.op == "aten::sin"
    assert report.amplifier.place.source.endswith(line_of("amplifies"))
    text = str(report)
    assert "cannot tell" in text.splitlines()[0]
    assert all(words in text for words in ("aten::sin at", "before the op", "rtol"))
    assert json.loads(report.to_json())["verdict"] == "cannot tell"
    assert faithful_ops.verify(model, x, program=zeros(500), atol=1e-3).verdict == "fails"


def test_a_right_file_is_undecided_too_until_a_tolerance_decides():
    model, x = Apply(lambda x: ((x * 1e9).sin(), x.tanh())), torch.randn(500)
    program = faithful_ops.export(model, (x,), verbose=False)
    report = faithful_ops.verify(model, x, program=program)
    assert report.verdict == "cannot tell"
    assert [output.decided for output in report.runs[0].outputs] == [False, True]
    assert faithful_ops.verify(model, x, program=program, atol=1e-5).verdict == "holds"


def test_an_op_that_is_wrong_alone_decides_it():
    model, x = Chaotic().eval(), torch.randn(500)
    file = faithful_ops.export(model, (x,), verbose=False).model_proto
    next(node for node in file.graph.node if node.op_type == "Sin").op_type = "Cos"
    report = faithful_ops.verify(model, x, program=file)
    assert (report.verdict, report.fault.op) == ("fails", "aten::sin")


SIGNAL, ERROR = torch.randn(2, 999, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("exact", "noise", "hides"),
    [
        (SIGNAL, 1e-7, False),
        (SIGNAL, 1e-2, False),
        (SIGNAL, 0.3, True),
        (1000 + SIGNAL, 1.0, True),  # zeros would fail, and a shuffle would pass
        (0 * SIGNAL, 1e-7, False),  # a residual, for which zeros are right
        (1 + 0 * SIGNAL, 1e-6, False),  # a sum of probabilities, for which a shuffle is right
    ],
)
def test_which_noise_hides_anything(exact, noise, hides):
    assert Noise((exact + noise * ERROR).float(), exact).hides_anything(1.0) == hides


def test_integers_that_the_noise_decides():
    exact, own = torch.randint(10, (2, 200))
    assert Noise(own, exact).hides_anything(0.9)
    assert not Noise(own, exact).hides_anything(Noise(own, exact).excess(own))
    assert not Noise(torch.cat([own[:2], exact[2:]]), exact).hides_anything(1.0)


@pytest.mark.models
def test_a_phase_vocoder():
    from torchaudio import transforms

    stretch = transforms.TimeStretch(fixed_rate=1.3)
    model = torch.nn.Sequential(transforms.Spectrogram(power=None), stretch, transforms.InverseSpectrogram()).eval()
    x = torch.sin(torch.arange(8000) * 0.3)[None] + torch.randn(1, 8000) * (torch.arange(8000) > 4000)
    length = model(x).shape[-1]
    text = f"""<ir_version: 9, opset_import: ["": 18]> g (float[1, 8000] x) => (float[1, {length}] y)
    <int64[2] size = {{1, {length}}}> {{ y = ConstantOfShape(size) }}"""
    report = faithful_ops.verify(model, x, program=onnx.parser.parse_model(text))
    assert report.verdict == "cannot tell"
    assert report.amplifier.place.module == "1"
