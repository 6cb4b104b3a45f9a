"""`verify` runs several steps of a model that has state."""

import copy
import json

import onnx
import pytest
import torch
from torch import nn

import faithful_ops
from tests.diagnose import models
from tests.diagnose.models import Echo

STEPS = ["example", "example, step 2", "example, step 3"]
SHAPES = ({0: torch.export.Dim.AUTO},)


def exported(model, x, **options):
    return faithful_ops.export(model, (x,), verbose=False, **options).model_proto


def labels(runs):
    return list(dict.fromkeys(run.input for run in runs))


def test_a_right_file_holds_in_its_results_and_its_state_and_the_model_is_left_alone():
    model, x = Echo(), torch.randn(6)
    before = copy.deepcopy(model.state_dict())
    options = {"every_op": True, "timing": True, "compare_stock": True, "more_inputs": [torch.randn(3)]}
    report = faithful_ops.verify(model, x, dynamic_shapes=SHAPES, **options)
    report.raise_on_failure()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert labels(report.runs)[:3] == STEPS
    assert {"more_inputs[0], step 3", "x of [12]", "x of [1]"} <= set(labels(report.runs))
    assert {tuple(o.name for o in run.outputs) for run in report.runs} == {
        ("output", "state['tail']", "state['level']")
    }
    assert [note.split(".")[0] for note in report.notes] == ["The file has the state tail, level"]
    assert "aten::tanh" in {step.op for step in report.steps}
    assert [run.ok for run in report.stock[:3]] == [True, False, False]
    assert len(report.timings) == 3


@pytest.mark.parametrize("options", [{"only": []}, {"skip": ["state"]}], ids=["stock", "skipped"])
def test_frozen_buffers_are_named(options):
    model, x = Echo(), torch.randn(6)
    model(x)  # The tail now holds what the example would put there.
    for given in (options, {"program": exported(model, x, **options)}):
        report = faithful_ops.verify(model, x, **given)
        assert (report.verdict, report.frozen, report.weights) == ("fails", ("tail", "level"), ())
        assert "tail, level" in str(report) and "tail, level" in report.to_html()
        assert json.loads(report.to_json())["frozen"] == ["tail", "level"]


class WarmsUp(nn.Module):
    def __init__(self, is_read):
        super().__init__()
        self.is_read, self.calls = is_read, nn.Buffer(torch.tensor(0))
        self.eval()

    def forward(self, x):
        self.calls += 1
        return x * (self.calls > 100) if self.is_read else x * 2


def test_a_frozen_counter_fails_if_it_can_reach_a_result_however_late():
    x = torch.randn(4)
    report = faithful_ops.verify(WarmsUp(True), x, skip=["state"])
    assert (report.verdict, report.frozen) == ("fails", ("calls",))
    report = faithful_ops.verify(WarmsUp(True), x, skip=["state"], atol=0.1)
    assert report.ok and "freezes calls" in report.notes[0]
    report = faithful_ops.verify(WarmsUp(False), x, skip=["state"])
    assert (report.ok, report.notes) == (True, ())


def test_state_in_a_plain_attribute_is_named_too():
    class Summing(nn.Module):
        total = None

        def forward(self, x):
            self.total = x if self.total is None else self.total + x
            return self.total * 1

    file = exported(nn.ReLU().eval(), torch.rand(4))
    assert faithful_ops.verify(Summing().eval(), torch.rand(4), program=file).frozen == ("total",)


def bent(x):
    return x.tanh()


def test_an_op_that_goes_wrong_only_in_a_later_step_is_named():
    model, x = Echo(models.Apply(bent)), torch.randn(6) + 2
    nn.init.zeros_(model.mix.bias)
    file = exported(model, x)
    next(node for node in file.graph.node if node.op_type == "Tanh").op_type = "Sin"
    report = faithful_ops.verify(model, x, program=file)
    assert labels(run for run in report.runs if not run.ok) == STEPS[1:]
    assert (report.fault.op, report.fault.place.module, report.frozen) == ("aten::tanh", "inner", ())


def test_a_wrong_next_state_fails_at_once():
    model, x = Echo(), torch.randn(6)
    file = exported(model, x)
    file.graph.node.append(onnx.helper.make_node("Neg", ["tail.next"], ["negated"]))
    file.graph.output[1].name = "negated"
    report = faithful_ops.verify(model, x, program=file)
    assert [output.ok for output in report.runs[0].outputs] == [True, False, True]


def test_other_weights_are_named_though_the_first_state_hides_them():
    model, x = Echo(), torch.randn(6)
    file = exported(model, x)
    nn.init.normal_(model.mix.weight)
    assert faithful_ops.verify(model, x, program=file).weights == ("mix.weight",)


def test_a_model_that_has_run_since_the_export_holds_with_a_note():
    model, x = Echo(), torch.randn(6)
    file = exported(model, x)
    model(torch.randn(6))
    report = faithful_ops.verify(model, x, program=file)
    assert report.ok
    assert "first state is not the model's in tail, level" in report.notes[1]
    report = faithful_ops.verify(nn.Tanh().eval(), x, program=file)
    assert "the model has no such buffer" in report.runs[0].error


class Cache(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.rows, self.at = nn.Buffer(torch.zeros(2, 4, dtype=dtype)), nn.Buffer(torch.tensor([0]))
        self.eval()

    def forward(self, x):
        self.rows.index_copy_(0, self.at, x[None] * 3)
        self.at += 1
        return self.rows.sum(0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64])
def test_the_steps_end_where_eager_does(dtype):
    report = faithful_ops.verify(Cache(dtype), torch.randn(4, dtype=dtype), timing=dtype == torch.bfloat16)
    report.raise_on_failure()
    assert labels(report.runs) == STEPS[:2]
    assert "Eager raises in step 3 of example" in report.notes[-1]


def test_an_exported_program():
    model, x = Echo(), torch.randn(6)
    report = faithful_ops.verify(program := torch.export.export(model, (x,), strict=False))
    assert (report.ok, labels(report.runs)) == (True, STEPS)
    assert not program.state_dict["tail"].any()
