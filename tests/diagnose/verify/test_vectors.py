"""Eigenvectors and singular vectors are judged by what is determined."""

import contextlib
import copy
import functools

import numpy as np
import pytest
import torch
from onnx import helper, numpy_helper
from torch import linalg, nn

import faithful_ops
from tests.diagnose.models import Apply, line_of
from tests.versions import float64_transposes_load


class Principal(nn.Module):
    def forward(self, x):
        vectors = linalg.eigh(x.mT @ x).eigenvectors  # eigh
        u, _, vh = linalg.svd(x)  # svd
        return (x @ vectors).exp(), (u[..., :4] + 1) @ vh


@functools.cache
def principal():
    model, x = Principal().eval(), torch.randn(3, 6, 4, generator=torch.Generator().manual_seed(0))
    return model, x, faithful_ops.export(model, (x,), verbose=False).model_proto


def mixed(op, position, matrix, from_left=False):
    """The file, with one result of an op multiplied by a matrix before anything reads it."""
    file = copy.deepcopy(principal()[2])
    nodes = file.graph.node
    ours = [
        i
        for i, node in enumerate(nodes)
        if any(op in p.value for p in node.metadata_props if p.key.endswith("fx_node"))
    ]
    read = {name for i, node in enumerate(nodes) if i not in ours for name in node.input}
    results = sorted((name, i) for i in ours for name in nodes[i].output if name in read and name.startswith("getitem"))
    name, index = results[position]
    for node in nodes:
        node.input[:] = ["unmixed" if x == name and node in (nodes[i] for i in ours) else x for x in node.input]
    nodes[index].output[list(nodes[index].output).index(name)] = "unmixed"
    file.graph.initializer.append(numpy_helper.from_array(np.asarray(matrix, np.float32), "mixer"))
    node = helper.make_node("MatMul", ["unmixed", "mixer"][:: -1 if from_left else 1], [name])
    node.metadata_props.extend(nodes[index].metadata_props)
    nodes.insert(index + 1, node)
    return file


def test_right_vectors_hold_downstream_and_op_by_op_whatever_their_signs():
    model, x, file = principal()
    for program in (file, mixed("linalg_eigh", 0, np.diag([1, -1, -1, 1]))):
        report = faithful_ops.verify(model, x, program=program, every_op=True)
        report.raise_on_failure()
        assert ["judged by what is determined" in note for note in report.notes] == [True]
        assert {"aten::_linalg_eigh", "aten::_linalg_svd"} <= {step.op for step in report.steps}
        assert not [step for step in report.steps if step.problem]


@pytest.mark.parametrize(
    ("op", "position", "matrix"),
    [
        ("eigh", 0, np.eye(4)[[1, 0, 2, 3]]),  # two vectors change places
        ("eigh", 0, np.eye(4) * 1.001),
        ("eigh", 0, np.eye(4) + 1e-3 * (np.eye(4, k=1) - np.eye(4, k=-1))),  # turned a little, and still orthonormal
        ("eigh", 0, np.zeros((4, 4))),
        ("svd", 0, np.diag([-1, 1, 1, 1, 1, 1])),  # a sign of U, without that of Vh
    ],
)
def test_wrong_vectors_fail_and_are_located(op, position, matrix):
    model, x, _ = principal()
    report = faithful_ops.verify(model, x, program=mixed(f"linalg_{op}", position, matrix))
    assert report.verdict == "fails"
    assert report.fault.op == f"aten::_linalg_{op}"
    assert report.fault.place.source.endswith(line_of(op))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.float64])
def test_repeated_values_ties_and_null_spaces_raise_no_false_alarm(dtype):
    def everything(x):
        return linalg.eigh(x @ x.mH), linalg.svd(x), -linalg.svd(x[..., :3], full_matrices=False).Vh, torch.svd(x).V * 2

    rotation = linalg.qr(torch.randn(4, 4, dtype=dtype)).Q
    spectra = torch.tensor([[1, 1, 1, 1], [2, 2, 1, 0], [1, 1e-3, 1e-6, 0], [0, 0, 0, 0]], dtype=dtype)
    x = torch.cat([rotation * spectra[:, None] @ rotation.mH, (torch.ones(1, 4, 4) + torch.eye(4)).to(dtype)])
    report = faithful_ops.verify(Apply(everything), x, every_op=True)
    assert report.steps
    with float64_transposes_load() if dtype == torch.float64 else contextlib.nullcontext():
        report.raise_on_failure()
        assert not [step for step in report.steps if step.problem]
