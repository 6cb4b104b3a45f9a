"""With dynamic axes, `verify` tries other sizes by itself. The stock exporter supplies the faults."""

import onnx
import pytest
import torch
from torch import nn
from torch.export import Dim

import faithful_ops
from faithful_ops.diagnose.calls import Call
from faithful_ops.diagnose.verify.sizes import OtherSizes
from tests.diagnose.models import Apply, line_of

AUTO = Dim.AUTO


class Pool(nn.Module):
    def forward(self, x):
        x = x.tanh()
        return nn.functional.adaptive_avg_pool2d(x, 6) + 1  # pool


class Ramp(nn.Module):
    def forward(self, x):
        ramp = torch.linspace(0, 1, x.shape[0])  # ramp
        return x.tanh() * ramp


class Branch(nn.Module):
    def forward(self, x):
        x = x.tanh()
        if x.shape[0] < 50:
            return x * 2
        return x * 3  # long


class Pair(nn.Module):
    def forward(self, x, y):
        return x.sum() + y.sum()


@pytest.mark.parametrize(
    ("model", "shape", "axes", "op", "marker"),
    [
        (Pool(), (1, 2, 12, 12), (2, 3), "adaptive_avg_pool2d", "pool"),
        (Ramp(), (6,), (0,), "linspace", "ramp"),
        (Branch(), (6,), (0,), "mul", "long"),
    ],
)
def test_other_values_at_another_size_fail_and_are_located(model, shape, axes, op, marker):
    report = faithful_ops.verify(model.eval(), torch.randn(shape), dynamic_shapes=(dict.fromkeys(axes, AUTO),), only=[])
    assert report.verdict == "fails"
    assert all(run.ok for run in report.runs if run.input == "example")
    assert op in report.fault.op
    assert report.fault.place.source.endswith(line_of(marker))


def test_a_stored_file_is_tried_too_unless_that_is_turned_off(tmp_path):
    model, x = Branch().eval(), torch.randn(6)
    faithful_ops.export(model, (x,), path := tmp_path / "m.onnx", dynamic_shapes=({0: AUTO},), only=[], verbose=False)
    assert {run.input for run in faithful_ops.verify(model, x, program=path).runs if not run.ok} == {"x of [50]"}
    report = faithful_ops.verify(model, x, program=path, other_sizes=False)
    assert (report.ok, len(report.runs)) == (True, 2)


def test_a_size_that_takes_the_other_side_of_a_branch_holds():
    report = faithful_ops.verify(Branch().eval(), torch.randn(30), dynamic_shapes=({0: AUTO},))
    assert (report.ok, report.stopped) == (True, ())
    assert "x of [60]" in {run.input for run in report.runs}


def test_a_guard_stops_the_run_and_says_why():
    model = Apply(lambda x: x * 2 if x.shape[0] < 50 else x.double())
    report = faithful_ops.verify(model, torch.randn(30), dynamic_shapes=({0: AUTO},))
    assert report.ok
    assert {run.error.partition(" (")[0] for run in report.stopped} == {"This file needs x.shape[0] < 50"}


def test_a_declared_range_is_kept_to_whether_given_or_recorded():
    model, x, shapes = Branch().eval(), torch.randn(40), ({0: Dim("n", min=30, max=49)},)
    program = faithful_ops.export(model, (x,), dynamic_shapes=shapes, only=[], verbose=False)
    for given in (shapes, None):
        report = faithful_ops.verify(model, x, program=program, dynamic_shapes=given)
        assert report.ok
        assert {run.outputs[0].shape[0] for run in report.runs} == {30, 40, 41, 42}
    report = faithful_ops.verify(program.exported_program, program=program)
    assert {run.outputs[0].shape[0] for run in report.runs} == {30, 40, 41, 42}


def test_a_run_that_stops_is_reported_and_a_size_that_eager_refuses_is_skipped():
    text = """<ir_version: 9, opset_import: ["": 18]> g (float[n] x) => (float[m] y)
    <int64[2] rows = {-1, 4}, int64[1] flat = {-1}> { [folding] r = Reshape(x, rows) y = Reshape(r, flat) }"""
    model = Apply(lambda x: x.reshape(-1, 2).flatten())
    report = faithful_ops.verify(model, torch.randn(4), program=onnx.parser.parse_model(text))
    assert report.ok
    assert {run.input for run in report.runs} == {"example", "x of [8]"}
    assert {run.input for run in report.stopped} == {"x of [2]"}
    assert "stops at 1 other size" in str(report)
    assert str(report).count("folding") == 1


def offered(signature, *args):
    graph = onnx.parser.parse_graph(f"g ({signature}) => (float z) {{ z = Identity(x) }}")
    model, found = Pair(), []
    OtherSizes(graph, model, model, Call(args, {}), None).offer(lambda _, call: found.append(call.args))
    return found


def test_the_sizes_are_larger_odd_smaller_and_one_and_related_axes_move_together():
    calls = offered('float[n, 3] x, float["2*n + 1"] y', torch.randn(8, 3), torch.randn(17))
    assert [(*x.shape, *y.shape) for x, y in calls] == [(n, 3, 2 * n + 1) for n in (16, 13, 4, 1)]


def test_equal_axes_of_two_inputs_move_together_and_once_apart():
    calls = offered("float[n] x, float[m] y", torch.randn(8), torch.randn(8))
    assert [(len(x), len(y)) for x, y in calls] == [(16, 16), (13, 13), (4, 4), (1, 1), (9, 11)]


def test_the_values_are_the_examples_with_no_new_ties_and_in_their_order():
    x, offsets = 5 + torch.rand(8, 3), torch.tensor([0, 3, 3, 7, 20])
    for new, new_offsets in offered("float[n, 3] x, int64[m] y", x, offsets):
        assert x.min() <= new.min() and new.max() <= x.max()
        assert new.unique().numel() == new.numel()
        assert set(new_offsets.tolist()) <= set(offsets.tolist())
        assert new_offsets[0] == 0 and (new_offsets.diff() >= 0).all()


def test_bags_masks_and_a_top_k_raise_no_false_alarm():
    class Ranker(nn.Module):
        def __init__(self):
            super().__init__()
            self.bag = nn.EmbeddingBag(50, 8, mode="mean", include_last_offset=True)

        def forward(self, indices, offsets, scores, mask):
            return self.bag(indices, offsets), scores.topk(2).indices, (scores * mask).softmax(-1)

    args = torch.randint(50, (12,)), torch.tensor([0, 3, 3, 9, 12]), torch.randn(2, 6), torch.ones(2, 6).tril(3)
    shapes = {0: AUTO}, {0: AUTO}, {0: AUTO, 1: AUTO}, {0: AUTO, 1: AUTO}
    report = faithful_ops.verify(Ranker().eval(), args, dynamic_shapes=shapes)
    report.raise_on_failure()
    assert len({run.input for run in report.runs}) > 10
