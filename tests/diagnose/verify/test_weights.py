"""A file with other weights than the model's is said to have them, and no op is blamed."""

import copy
import functools

import pytest
import torch
from torch import nn

import faithful_ops


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.conv, self.norm = nn.Embedding(20, 8), nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8)
        self.first, self.square, self.second = nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm(8)
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, tokens):
        x = self.norm(self.conv(self.table(tokens).mT)).mT
        return self.second(self.square(self.first(x)))


TOKENS = torch.arange(12).reshape(2, 6)


@functools.cache
def exported(stock):
    model = Net().eval()
    return model, faithful_ops.export(model, (TOKENS,), only=[] if stock else None, verbose=False).model_proto


def verified(names, stock=False, rows=slice(None), **options):
    model, file = exported(stock)
    model = copy.deepcopy(model)
    for name in names:
        weight = model.state_dict()[name][rows]
        weight += 0.01 * torch.rand_like(weight)
    return faithful_ops.verify(model, TOKENS, program=file, **options)


@pytest.mark.parametrize(
    "names",
    [
        ["conv.bias"],
        ["square.weight"],  # stored transposed, under another name
        ["second.weight"],  # stored once for both norms, under the first one's name
        ["table.weight", "norm.running_var", "square.weight"],
    ],
)
def test_the_weights_that_differ_are_named(names):
    report = verified(names)
    assert (report.verdict, list(report.weights), report.fault) == ("fails", names, None)
    assert "weights differ" in str(report).splitlines()[0]
    assert all(str(report).count(name) == 1 for name in names)


def test_rows_that_the_example_never_reads_count():
    report = verified(["table.weight"], rows=slice(15, None))
    assert (report.ok, report.weights) == (False, ("table.weight",))
    lenient = verified(["table.weight"], rows=slice(15, None), atol=1e-4)
    assert lenient.ok
    assert "table.weight" in lenient.notes[0]


def test_a_folded_batch_norm_is_not_a_difference():
    assert "BatchNormalization" not in {node.op_type for node in exported(True)[1].graph.node}
    assert verified([], stock=True).ok
    assert verified(["table.weight"], stock=True).weights == ("table.weight",)
