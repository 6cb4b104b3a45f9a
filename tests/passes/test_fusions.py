"""Programs that ONNX Runtime's fusions would change. All are exported together, and each is run on its own."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn, tensor

from tests.harness import assert_matches, export, op_types, runners
from tools.sweep.exports import run_batch
from tools.sweep.samples import Sample

torch.manual_seed(0)
FILTERS = randn(16, 2, 3, 3)
NORMED = randn(8, 8, 8), randn(8), randn(8)
FREE = 50


def norm(x, w, b, power=2, keepdim=True, centre=lambda x, mean: x - mean, axis=-1):
    d = centre(x, x.mean(-1, keepdim=keepdim))
    return d / torch.sqrt((d**power).mean(axis, keepdim=keepdim) + 1e-5) * w + b


PROGRAMS = {
    "transposed-times-vector": (lambda a, v: a.T @ v, randn(3, 3), randn(3)),
    "transposed-further-up": (lambda a, v: a.mT.relu() @ v, randn(2, 3, 3), randn(3)),
    "integer-reciprocal": (
        lambda x, y: torch.div(1, x, rounding_mode="trunc") * y,
        tensor([1, 2, -3]),
        tensor([5, 8, 9]),
    ),
    "reciprocal-with-axes": (lambda x, y: torch.ones(1, 1).div(x) * y, randn(3), randn(3)),
    "fourth-power": (lambda *args: norm(*args, power=4), *NORMED),
    "mean-minus-x": (lambda *args: norm(*args, centre=lambda x, mean: mean - x), *NORMED),
    "no-keepdim": (lambda *args: norm(*args, keepdim=False), *NORMED),
    "rms-with-no-keepdim": (lambda *args: norm(*args, keepdim=False, centre=lambda x, _: x), *NORMED),
    "two-axes": (lambda *args: norm(*args, axis=1), *NORMED),
    "weight-widens": (norm, randn(8, 8, 1), *NORMED[1:]),
    "scale-keeps-range": (lambda a, b: (a * 1e-25) @ (b / 1e25), randn(3, 3) * 1e25, randn(3, 3) * 1e25),
    "infinite-gain": (lambda x: F.conv2d(x, FILTERS) * torch.inf, randn(1, 2, 5, 5)),
    "sigmoid-of-a-scalar": (lambda x: x * torch.sigmoid(x * tensor([1.7])), randn(())),
    "range-counts-down": (lambda x: F.embedding(torch.arange(x.shape[0] - 1, -1, -2), x), randn(FREE, 2)),
    "zeros-around-a-pool": (lambda x: F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 3), -torch.rand(1, 2, 6, 6)),
    "float64-relu-clamp": (lambda x: x.relu().clamp(-1, 0.5), randn(9).double()),
    "integer-relu-clamp": (lambda x: x.relu().clamp(-1, 2), torch.arange(-4, 5, dtype=torch.int32)),
}
SAMPLES = {name: Sample(fn, (args, {})) for name, (fn, *args) in PROGRAMS.items()}


@pytest.fixture(scope="module")
def files():
    wanted = {sample: sample.call(sample.tensors) for sample in SAMPLES.values()}
    return run_batch(wanted, stock=False, examine=lambda sample, part, want: part, free_from=FREE)


@pytest.mark.parametrize("name", PROGRAMS)
def test_fusions_keep_the_result(files, name):
    sample = SAMPLES[name]
    for run in runners(files[sample]):
        assert_matches(run(sample.tensors), sample.call(sample.tensors), tol=1e-6)


def test_a_true_norm_is_left_to_be_fused():
    assert "Sum" not in op_types(export(norm, NORMED))
