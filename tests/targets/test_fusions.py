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
LEFT, RIGHT = randn(2, 10, 10, 3, 3)
BIAS, COLUMNS, ZERO = randn(10), randn(3, 4), torch.zeros(1)
STATISTICS = randn(4), torch.rand(4) + 1, randn(4), randn(4)
FREE = 50


def standardised(x, power=2, keepdim=True, centre=lambda x, mean: x - mean, axis=-1):
    d = centre(x, x.mean(-1, keepdim=keepdim))
    return d / torch.sqrt((d**power).mean(axis, keepdim=keepdim) + 1e-5)


def norm(x, w, b, **options):
    return standardised(x, **options) * w + b


def gate(x):
    return 1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x**3))


def huge(scale, *shape):
    return (1 + torch.rand(shape)) * scale


def resized(x, there, back, **options):
    return F.interpolate(x.permute(there), **options).clamp(0, 1).permute(back)


FIRST, LAST = (0, 3, 1, 2), (0, 2, 3, 1)
PROGRAMS = {
    "transposed-further-up": (lambda a, v: a.mT.relu() @ v, randn(2, 3, 3), randn(3)),
    "reciprocal-with-axes": (lambda x, y: torch.ones(1, 1).div(x) * y, randn(3), randn(3)),
    "fourth-power": (lambda *args: norm(*args, power=4), *NORMED),
    "mean-minus-x": (lambda *args: norm(*args, centre=lambda x, mean: mean - x), *NORMED),
    "no-keepdim": (lambda *args: norm(*args, keepdim=False), *NORMED),
    "two-axes": (lambda *args: norm(*args, axis=1), *NORMED),
    "weight-widens": (norm, randn(8, 8, 1), *NORMED[1:]),
    "norm-of-a-half": (lambda x, w, b: norm(x.float(), w, b), NORMED[0].half(), *NORMED[1:]),
    "norm-of-bytes": (lambda x, w, b: norm(x.float(), w, b), torch.randint(256, (4, 8)).byte(), *NORMED[1:]),
    "norm-of-a-rounding": (lambda x, w, b: norm((x * 2).half().float(), w, b), *NORMED),
    "norm-with-wider-weights": (norm, NORMED[0], randn(8).double(), randn(8).double()),
    "norm-of-a-vector": (lambda x, w, b: b + standardised(x) * w, randn(8), *NORMED[1:]),
    "rms-of-a-vector": (lambda x, w: w * (x / torch.sqrt((x**2).mean(-1, keepdim=True) + 1e-5)), randn(8), randn(8)),
    "residual-norm-with-one-weight": (lambda x, y, w, b: norm(x + y, w, b), *randn(2, 2, 3, 8), *randn(2, 1)),
    "gelu-shares-its-half": (lambda x: (half := 0.5 * x) * gate(x) + half, randn(4, 8)),
    "gelu-of-a-scalar": (lambda x: -(0.5 * x * gate(x)), tensor(0.7)),
    "gelu-gains-an-axis": (lambda x: x * 0.5 * (1 + torch.erf(x / tensor([2**0.5]))), tensor(0.7)),
    "nearly-a-gelu": (lambda x: x * 0.5 * (1.000009 + torch.erf(x / 2**0.5)), -huge(8, 9)),
    "scale-behind-a-transpose": (lambda a, b: (a * 1e-30).mT @ b, huge(1e30, 2, 3, 3), huge(1e20, 2, 3, 3)),
    "scale-behind-a-scale": (lambda a, b: (a * 1e-30 * 2) @ b, huge(1e30, 3, 3), huge(1e20, 3, 3)),
    "scales-that-add-up": (lambda a, b: (a * 1e-7) @ (b * 1e-7), huge(1e22, 3, 3), huge(1e22, 3, 3)),
    "scale-keeps-range": (lambda a, b: (a * 1e-25) @ (b / 1e25), randn(3, 3) * 1e25, randn(3, 3) * 1e25),
    "huge-gain": (lambda x: F.conv2d(x, FILTERS * 100) * 1e38, randn(1, 2, 5, 5) * 1e-30),
    "reciprocal-behind-a-transpose": (
        lambda x, y: (torch.div(1, x, rounding_mode="trunc").T * y.T).T,
        tensor([[1, 2], [-3, 4]]),
        tensor([[5, 8], [9, 7]]),
    ),
    "relu-behind-a-transpose": (lambda x: x.relu().T.clamp(-1, 1).T, randn(3, 4).double()),
    "norm-of-channels": (lambda x, w, b: norm(x.permute(LAST), w, b).permute(FIRST), randn(2, 8, 8, 8), *NORMED[1:]),
    "halves-to-bytes": (lambda x: (x * 255).byte(), torch.rand(40, 40).half()),
    "bfloat16-to-bytes": (lambda x: x.bfloat16().byte(), torch.rand(40, 40) * 250),
    "doubles-to-shorts": (lambda x: x.float().short(), torch.arange(1, 9).double() - 1e-12),
    "longs-that-wrap": (lambda x: x.long().int(), tensor([5e9, -7e10])),
    "cubic-of-pixels": (lambda x: resized(x, FIRST, LAST, scale_factor=0.5, mode="bicubic"), torch.rand(1, 8, 8, 3)),
    "linear-of-channels": (lambda x: resized(x, LAST, FIRST, scale_factor=2, mode="bilinear"), torch.rand(2, 7, 6, 3)),
    "padded-weights": (
        lambda x, w: F.conv2d(x, F.pad(w, (1, 1, 1, 1)), padding=1),
        randn(1, 2, 5, 5),
        randn(2, 2, 1, 1),
    ),
    "returned-convolution": (
        lambda x: ((y := F.conv2d(x, LEFT, BIAS)), y + F.conv2d(x, RIGHT, BIAS)),
        randn(1, 10, 5, 5),
    ),
    "returned-layer": (lambda a, b: ((y := F.linear(a.T, b)), y.T), randn(3, 3), randn(3, 3)),
    "returned-product": (lambda x: ((y := (x @ COLUMNS).reshape(6, 4, 1)), F.batch_norm(y, *STATISTICS)), randn(6, 3)),
    "zero-after-a-layer": (lambda x, w: F.linear(x.chunk(3, 1)[2], w) + ZERO, randn(4, 9), randn(1, 3)),
    "infinite-gain": (lambda x: F.conv2d(x, FILTERS) * torch.inf, randn(1, 2, 5, 5)),
    "sigmoid-of-a-scalar": (lambda x: x * torch.sigmoid(x * tensor([1.7])), randn(())),
    "range-counts-down": (lambda x: F.embedding(torch.arange(x.shape[0] - 1, -1, -2), x), randn(FREE, 2)),
    "zeros-around-a-pool": (lambda x: F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 3), -torch.rand(1, 2, 6, 6)),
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


def test_two_draws_stay_two():
    chance = torch.full((4000,), 0.25)
    for run in runners(export(lambda x: (torch.bernoulli(x), torch.bernoulli(x)), (chance,))):
        first, second = run([chance])
        # Seven standard deviations.
        assert abs(first.mean() - 0.25) < 0.05
        assert abs((first != second).float().mean() - 0.375) < 0.055
