"""Nested Ifs whose conditions the runtime knows as it loads the file."""

import subprocess
import sys

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import randint, randn

from faithful_ops.diagnose.runtime import Runner
from tests.harness import ANY, assert_matches, export, usual_nodes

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
    # One each for the whole table, even bags, sorted ones and the pieces of a long one. The pass would add a fifth.
    assert sum(node.op_type == "Loop" for node in usual_nodes(model.graph)) == 4
