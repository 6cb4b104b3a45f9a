"""`verify` judges a quantised model in steps."""

import pytest
import torch
import torch.ao.quantization as quantization
from torch import nn

import faithful_ops
from faithful_ops.diagnose.saved import replay
from faithful_ops.diagnose.verify.measure import Reach
from tests.ops.test_quantized import calibrated

pytestmark = pytest.mark.filterwarnings("ignore")  # torch.ao is deprecated.


def test_a_few_values_may_be_a_step_off_but_not_all(tmp_path):
    x = torch.randn(400, 16)
    model = quantization.convert(calibrated(nn.Linear(16, 32), x=x))
    program = faithful_ops.export(model, (x,), verbose=False)
    report = faithful_ops.verify(model, (x,), program=program, save=tmp_path)
    assert report.ok and any("judged in steps" in note for note in report.notes)
    assert any(output.errors.differing for run in report.runs for output in run.outputs)
    assert replay.main([str(tmp_path)]) == 0
    layer = model[1]
    layer.set_weight_bias(layer.weight(), layer.bias() + layer.scale)
    report = faithful_ops.verify(model, (x,), program=program, save=tmp_path)
    assert not report.ok and "quantisation step" in str(report)
    assert replay.main([str(tmp_path)]) == 1


def test_one_value_that_is_many_steps_off_shows():
    eager = torch.zeros(6400)
    reach = Reach(eager)
    reach.add(eager.index_fill(0, torch.arange(100), 0.5))
    assert reach.excess(eager.index_fill(0, torch.tensor(7), 0.5)) == 1
    assert reach.excess(eager.index_fill(0, torch.tensor(7), 1.5)) == 3
    assert reach.excess(eager + 0.5) == 8
