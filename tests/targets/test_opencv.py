"""The default file on OpenCV, and what that costs ONNX Runtime."""

import importlib.util

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import randn

import faithful_ops
from faithful_ops.diagnose.runtime import CPU
from tests.harness import Call, export, nodes, op_types
from tests.targets.table import absent


@pytest.fixture
def on_opencv():
    if importlib.util.find_spec("cv2") is None:
        absent("opencv", "OpenCV is not installed")
    import cv2

    def run(fn, *args):
        model = export(fn, args)
        net = cv2.dnn.readNetFromONNX(np.frombuffer(model.SerializeToString(), np.uint8))
        for value, x in zip(model.graph.input, args, strict=True):
            net.setInput(x.numpy(), value.name)
        return torch.tensor(net.forward())

    return run


def chain(a, b):
    a, b = a.bfloat16(), b.bfloat16()
    return ((a * b + a) * b - a).float()


def test_every_tie_and_its_neighbours_round_as_in_eager(on_opencv):
    def rounded(x):
        return x.bfloat16().float()

    bits = (torch.arange(2**16) << 16)[:, None] + torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = bits.to(torch.int32).view(torch.float32)
    x = x[((x.abs() >= 1e-35) & (x.abs() <= 1e33)) | x.isinf() | (x == 0)]  # The range that docs/targets.md states.
    assert torch.equal(on_opencv(rounded, x).view(torch.int32), rounded(x).view(torch.int32))


def test_bfloat16_arithmetic(on_opencv):
    args = randn(2, 4096)
    assert torch.equal(on_opencv(chain, *args), chain(*args))


@pytest.mark.parametrize("rows", [1, 3, 16])
def test_many_updates_to_few_rows(on_opencv, rows):
    def accumulate(x, index, updates):
        return x.index_add(0, index, updates)

    args = torch.zeros(rows, 128), torch.randint(rows, (20_000,)), torch.randint(9, (20_000, 128)).float()
    assert torch.equal(on_opencv(accumulate, *args), accumulate(*args))


@pytest.mark.parametrize("lengths", [[30] * 4000, [3] * 4001, [300] * 26, [200] + [3] * 3000, [300], [5, 300]], ids=len)
@pytest.mark.parametrize("weighted", [False, True])
def test_long_or_many_bags(on_opencv, lengths, weighted):
    def bags(table, indices, offsets, weights=None):
        return torch.nn.functional.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=weights)

    args = (
        torch.randint(9, (100, 64)).float(),
        torch.randint(100, (sum(lengths),)),
        torch.tensor([0, *lengths[:-1]]).cumsum(0),
    )
    args += (torch.randint(9, args[1].shape).float(),) * weighted
    assert torch.equal(on_opencv(bags, *args), bags(*args))


def test_onnx_runtime_runs_none_of_the_work_on_ties(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    onnxruntime.InferenceSession(export(chain, tuple(randn(2, 8))).SerializeToString(), options, providers=[CPU])
    assert op_types(onnx.load(options.optimized_model_filepath)) == {"Add", "Cast", "Mul", "Sub"}


@pytest.mark.parametrize("target", ["cuda", "webgpu", "openvino"])
def test_other_targets_have_no_work_on_ties(target):
    assert "If" not in op_types(export(chain, tuple(randn(2, 8)), target=target))


@pytest.mark.parametrize("optimize", [True, False])
def test_optimising_later_settles_each_rounding_once(optimize):
    with faithful_ops.register():
        program = torch.onnx.export(Call(chain), tuple(randn(2, 8)), dynamo=True, verbose=False, optimize=optimize)
    program.optimize()
    assert sum(node.op_type == "If" for node in nodes(program.model_proto.graph)) == 6
