"""Ifs: nested ones whose conditions are known as the file loads, and those whose values change devices on WebGPU."""

import subprocess
import sys

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import randint, randn

from faithful_ops.diagnose.runtime import Runner
from tests.harness import ANY, assert_matches, export, op_types, usual_nodes
from tests.targets.table import assert_close_to_eager, need

EDGES = torch.arange(9000) * 7 % 500
TABLE = torch.arange(6400.0).reshape(100, 64) % 9


def over_fixed_edges(x, rows):
    return x.index_add(1, EDGES, rows)


def bags_from_sizes(indices):
    total = indices.shape[0]
    return F.embedding_bag(indices, TABLE, torch.arange(0, total, 30).square() // total, mode="sum")


def with_sizes_fixed(model, args):
    """What a user's tool does before deployment."""
    for value, x in zip(model.graph.input, args, strict=True):
        for dim, length in zip(value.type.tensor_type.shape.dim, x.shape, strict=True):
            dim.dim_value = length
    return model


@pytest.mark.parametrize(
    ("fn", "make", "dynamic"),
    [
        (over_fixed_edges, lambda: (randn(1, 500, 64), randn(1, 9000, 64)), None),
        (over_fixed_edges, lambda: (randn(2, 500, 64), randn(2, 9000, 64)), ({0: ANY}, {0: ANY})),
        (bags_from_sizes, lambda: (randint(100, (120_000,)),), ({0: ANY},)),
    ],
    ids=["static-scatter", "scatter", "bags"],
)
def test_the_file_loads_and_is_right(fn, make, dynamic, tmp_path):
    args, path = make(), tmp_path / "model.onnx"
    onnx.save(model := with_sizes_fixed(export(fn, args, dynamic), args), path)
    # A crash would end the tests, so another process loads it first.
    load = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1])"
    subprocess.run([sys.executable, "-c", load, path], check=True)
    assert_matches(Runner(model)(list(args)), fn(*args), 0)


def test_conditions_on_the_data_are_left_as_they_are():
    def bags(indices, offsets):
        return F.embedding_bag(indices, TABLE, offsets, mode="sum")

    model = export(bags, (randint(100, (20,)), torch.tensor([0, 5, 9])), ({0: ANY}, {0: ANY}))
    # Even bags have two, by where their rows lie. The pass would add a Loop of its own.
    loops = sorted(node.attribute[0].g.name for node in usual_nodes(model.graph) if node.op_type == "Loop")
    assert loops == ["bag_neighbours", "bag_neighbours", "bag_piece", "bag_tile", "bag_whole"]


def by_sum(one, other):
    return lambda x: torch.cond(x.sum() > 0, one, other, (x * 2,))


def nested(x):
    y = (x * 2).sign() if x.shape[0] > 3 else x + 1
    return y.sign()[:, :2] if x.sum() > 0 else (y.double() * y).float()


CROSSING = {
    "result": by_sum(lambda x: x.neg().sign(), torch.neg),
    "operand": by_sum(lambda x: x.sign() * 3, torch.neg),
    "float64": by_sum(lambda x: (x.double() + 1).square().float(), torch.abs),
    "integers": by_sum(lambda x: x.argmax(1) * 3, lambda x: x.argmin(1)),
    "nested": nested,
}
PLAIN = {
    "layers": by_sum(lambda x: (x @ TABLE[:5, :5]).softmax(-1).sqrt(), lambda x: (x.sin() - x.cos()).relu()),
    "maximum": lambda x: x.repeat(1, 5000).amax(1),
    "clamp": lambda x: x.repeat(1, 50_000).clamp(-1, 0.5),
}


@pytest.mark.filterwarnings("ignore:The model has float64")
@pytest.mark.parametrize("target", ["cpu", "webgpu"])
@pytest.mark.parametrize("name", [*CROSSING, *PLAIN])
def test_a_branch_is_right_on_webgpu(name, target):
    need("webgpu")
    fn = (CROSSING | PLAIN)[name]
    model = export(fn, (torch.rand(4, 5),), ({0: ANY},), target=target)
    onnx.checker.check_model(model, full_check=True)
    if target == "cpu":
        assert "If" in op_types(model)
        assert ("SequenceEmpty" in op_types(model)) == (name in CROSSING)
    for run in (Runner(model), Runner(model, "webgpu")):
        for rows, shift in ((4, 1), (6, -1), (2, 1), (3, -1)):
            x = randn(rows, 5, generator=torch.manual_seed(rows)) + shift
            assert_close_to_eager(run([x]), fn(x), 1e-5)
