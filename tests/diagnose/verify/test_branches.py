"""`verify` on files that have both sides of a branch."""

import pytest
import torch
from torch import nn

import faithful_ops


class Forked(nn.Module):
    def forward(self, x):
        x = x.tanh() * 2
        x = x.cos() * 3 if x.sum() > 0 else (x.exp() * 4 + 1) * x
        return (x * 5).atan() * 6 + 2


def with_another_op(file, old):
    graphs = [file.graph, *(x.g for node in file.graph.node for x in node.attribute if x.HasField("g"))]
    next(node for graph in graphs for node in graph.node if node.op_type == old).op_type = "Sin"
    return file


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("sign", [1, -1])
def test_both_sides_hold_and_no_op_is_suspected(sign, dtype):
    x = sign * torch.rand(200, dtype=dtype)
    report = faithful_ops.verify(Forked().eval(), x, more_inputs=[-x], every_op=True)
    report.raise_on_failure()
    assert report.steps and not [step for step in report.steps if step.problem]


def test_an_op_is_named_on_the_examples_path_and_never_wrongly_off_it():
    model, x = Forked().eval(), torch.rand(200)
    program = faithful_ops.export(model, (x,), verbose=False)
    for op in ("Tanh", "Atan"):
        report = faithful_ops.verify(model, x, program=with_another_op(program.model_proto, op))
        assert report.fault.op == f"aten::{op.lower()}"
    report = faithful_ops.verify(model, x, more_inputs=[-x], program=with_another_op(program.model_proto, "Exp"))
    assert (report.verdict, report.fault) == ("fails", None)
    assert "another side of a branch" in report.notes[0]
