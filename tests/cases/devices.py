"""What is right on an x86 CPU by itself, and goes wrong on another provider unless the file takes care."""

import math

import torch
import torch.nn.functional as F
from torch import fft, linalg, rand, randn, tensor

from tests.harness import ANY, Case, U, accurate, computed_in, exact

INF, NAN, MAX = math.inf, math.nan, torch.finfo().max
LARGE = torch.randint(2**62, 2**62 + 999, (3, 400)) * tensor([[1], [-1], [1]])
LARGE[2, :4] = tensor([2**63 - 1, 2**63 - 2, -(2**63), 1 - 2**63])
SCORES = randn(6, 300)
MASKED = SCORES.masked_fill(torch.arange(300) > 1, -INF), SCORES.masked_fill(torch.arange(300) > 1, -MAX)
PLACES = tensor([0, 0, 0, 1, 1, 2, 2, 2, 3, 4, 4])
ODD = tensor([NAN, 1, 2, 3, NAN, 0, INF, 5, -2, -INF, 3])
ONE_ROUNDING = U[torch.float16]


def in_float16(name, fn, *args, kernel=None, **rest):
    """The sums inside are of float32, whose error is far below that of the one rounding."""
    halves = tuple(x.half() for x in args)
    return Case(f"device/{name}", kernel, fn, halves, ONE_ROUNDING, computed_in(torch.float64, fn), **rest)


def scatters(base, source):
    ways = [(how, own) for how in ("amax", "amin", "prod") for own in (True, False)]
    return [base.scatter_reduce(0, PLACES, source, how, include_self=own) for how, own in ways]


def extremes(x):
    return x.amax(1), x.amin(), x.max(0)[0], x.min(1, keepdim=True)[0], *torch.aminmax(x, dim=1)


def picks(x):
    values, places = x.topk(4)
    return values, x.gather(1, places), x.topk(4, largest=False)[0]


def there_and_back(x):
    z = fft.rfft(x)
    return fft.irfft(z * z.abs().sigmoid(), n=x.shape[-1])


def of_weights(x):
    return x * fft.irfft(fft.rfft(torch.arange(200.0).sin()))


def norms(x):
    return (
        F.layer_norm(x, x.shape[-1:]),
        F.instance_norm(x),
        F.group_norm(x, 2),
        *torch.native_layer_norm(x, [64], None, None, 1e-5),
    )


def near_zero(x):
    return x.log1p() / x, F.logsigmoid(1 / x.abs().sqrt().clamp(min=0.05)).neg().log()


def with_sizes(name, make, fn, small, large, **rest):
    """At a small fixed size, and at a dynamic one."""
    return [
        make(f"device/{name}", None, fn, small, **rest),
        make(f"device/{name}-dynamic", None, fn, small, dynamic=({0: ANY},), more=[(large,)], **rest),
    ]


CASES = [
    in_float16("half-mean", lambda x: (x * 64).mean(-1), rand(2, 4096)),
    in_float16("half-pool", lambda x: F.adaptive_avg_pool2d(x, 1), rand(1, 2, 256, 256)),
    in_float16("half-instance-norm", F.instance_norm, 300 * randn(2, 4, 8, 8)),
    in_float16("half-alpha", lambda c, a: torch.addmm(c, a, a, alpha=1e-7, beta=0.3), randn(8, 8), 999 * rand(8, 8)),
    in_float16("half-product", torch.matmul, rand(4, 4096), rand(4096, 8)),
    in_float16("half-linear", F.linear, rand(2, 3, 4096), rand(8, 4096), rand(8)),
    in_float16(
        "native-linear", F.linear, rand(2, 3, 9), rand(8, 9), rand(8), kernel="aten_linear", options={"target": "cuda"}
    ),
    in_float16("half-convolution", F.conv1d, rand(1, 1024, 6), rand(2, 1024, 4)),
    in_float16("half-softmax", lambda x: x.softmax(-1), 5 * randn(2, 1500)),
    exact(
        "device/scatters",
        "aten_scatter_reduce",
        scatters,
        tensor([1, 2, 3, NAN, -4, NAN]),
        ODD,
        more=[(randn(6), PLACES + 1.0)],
    ),
    *with_sizes("int64-extremes", exact, extremes, LARGE[:, :9], LARGE[:, 9:18].repeat(200, 1)),
    exact("device/int64-order", "aten_topk", lambda x: (x.topk(399)[0], x.sort()[0], *x.sort(stable=True)), LARGE),
    exact("device/small-topk", "aten_topk", picks, SCORES, more=[(x,) for x in (*MASKED, -MASKED[0], SCORES.log())]),
    accurate("device/one-frame", "aten__fft_c2r", there_and_back, randn(1, 512), tol=2e-6),
    accurate("device/transformed-weights", None, of_weights, randn(200), tol=2e-6),
    accurate("device/products-of-sizes", None, lambda x: fft.rfft(x / x.shape[0]), randn(3, 200), dynamic=({0: ANY},)),
    accurate("device/solve", None, linalg.solve, randn(40, 40) + 20 * torch.eye(40), randn(40, 3)),
    # Rounding the mean, 100, moves each result by up to 64 u of a deviation. The bound is four such roundings.
    *with_sizes(
        "far-norms", accurate, norms, randn(2, 4, 64) + 100, randn(80, 4, 64) + 100, tol=256 * U[torch.float32]
    ),
    *with_sizes("near-zero", accurate, near_zero, tensor([1e-9, -3e-8, 1e-4, 0.01, 0.5]), 1e-3 * randn(99)),
    *with_sizes("clamps", exact, lambda x: (x.clamp(-1, 2), x.clamp(min=-1), x.clip(max=2)), ODD, ODD.repeat(9)),
    *with_sizes(
        "log-sums", accurate, lambda x: (x.logsumexp(1), x.log_softmax(1)), randn(3, 9) + 1e4, randn(5, 9) - 1e6
    ),
    *with_sizes("float64-softmax", accurate, lambda x: x.softmax(1), SCORES.double(), SCORES[:2].double(), tol=1e-14),
]
