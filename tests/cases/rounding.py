import torch
import torch.nn.functional as F
from torch import randn, tensor

from tests.harness import ANY, Case, U, computed_in, exact

HALVES = (torch.float16, torch.bfloat16)


def sixteenths(*shape, dtype=torch.float16):
    """Products of these add up exactly in float32, in any order, but not in a half type."""
    return (torch.randint(-64, 64, shape) / 16).to(dtype)


def products(x, w):
    y = x * 1.001
    z = y @ w
    return (
        y,
        z,
        z * 3,
        (x @ w).relu() * x * 0.7,
        z.float(),
        z.T.float(),
        (z.clamp(-8, 8) @ w.sign()).double(),
        y.view(2, 4, -1).transpose(0, 1) @ w,
    )


def movement(x):
    i = tensor([2, 0])
    return (
        x.T,
        x[1:],
        x[i],
        x.expand(2, -1, -1),
        torch.cat([x, x]),
        *x.split(3),
        *x.unbind(1),
        F.pad(x, (1, 1)),
        x.tril(),
        x.repeat(2, 1),
        x.flip(0),
        torch.where(x > 0, x, -x),
        x.index_put((i,), x[:2]),
        x.masked_fill(x < 0.1, 0.3),
        *x.max(1),
        *x.sort(),
    )


def creation(x):
    return (
        torch.ones_like(x),
        x.new_zeros(3),
        torch.full((2,), 0.1, dtype=x.dtype),
        x.new_full((2,), 1e-3),
        torch.arange(2040, 2060, dtype=x.dtype),
        torch.zeros_like(x, dtype=torch.float32),
        torch.eye(3, dtype=x.dtype),
    )


def layer_ops(x, w):
    return (
        F.gelu(x, approximate="tanh"),
        F.silu(x),
        F.layer_norm(x, (32,), w[0], w[1]),
        x.softmax(-1),
        F.leaky_relu(x, 0.1),
        x.mean(1),
        x.std(1),
        x.logsumexp(1),
        x.cumsum(1),
        x.abs(),
        x.sum(),
        F.softplus(x),
        x.norm(dim=1),
    )


def per_type(dtype):
    name = f"half/{dtype}"
    a, b = (3 * randn(2, 4096)).to(dtype)
    yield exact(f"{name}/chain", None, lambda a, b: ((a * b + a) * b, (a * b).float(), (a * b).double() / 3), a, b)
    yield exact(
        f"{name}/own-casts",
        None,
        lambda x, y: ((x.to(dtype) - y.to(dtype)).float(), x.to(dtype).float() * 2),
        tensor([2049.0, 7e4, 1.0004]),
        tensor([2048.0, 4e4, 1.0]),
    )
    values = torch.arange(2**16).to(torch.int16).view(dtype).double()
    ties = torch.cat([(values[1:] + values[:-1]) / 2, tensor([65520.0, -0.0, torch.inf, 1e300], dtype=torch.float64)])
    halfway = torch.cat([ties * (1 + offset) for offset in (0, 2.0**-40, -(2.0**-40), 2.0**-23, -(2.0**-23))])
    yield exact(
        f"{name}/from-float64",
        "aten__to_copy",
        lambda x: (x.to(dtype), tensor([1 + U[dtype] + 2.0**-40], dtype=x.dtype).to(dtype) * x.to(dtype)),
        halfway,
    )
    yield exact(f"{name}/products", None, products, sixteenths(8, 32, dtype=dtype), sixteenths(32, 32, dtype=dtype))
    yield exact(
        f"{name}/linear",
        None,
        lambda x, w, b: F.linear(x, w, b).float(),
        sixteenths(2, 8, 32, dtype=dtype),
        sixteenths(16, 32, dtype=dtype),
        sixteenths(16, dtype=dtype),
        dynamic=({0: ANY, 1: ANY}, None, None),
        expect=lambda *a: F.linear(*(t.float() for t in a)).to(dtype).float(),
    )
    yield exact(
        f"{name}/convolution",
        None,
        lambda x, w: F.conv1d(x * 1.001, w).float(),
        sixteenths(2, 4, 32, dtype=dtype),
        sixteenths(3, 4, 5, dtype=dtype),
    )
    yield exact(f"{name}/movement", None, movement, randn(4, 3).to(dtype))
    yield exact(f"{name}/creation", None, creation, randn(4, 3).to(dtype))
    yield exact(f"{name}/sum-into-half", None, lambda x: x.sum(1, dtype=dtype), sixteenths(64, 8).float() * 1.0003)
    # Two right float32 results can round to neighbours. A second rounding would move a quarter of all values.
    yield Case(
        f"{name}/one-rounding-per-op",
        None,
        layer_ops,
        (randn(512, 32).to(dtype), randn(2, 32).to(dtype)),
        U[dtype] / 8,
        computed_in(torch.float32, layer_ops),
    )


CASES = [case for dtype in HALVES for case in per_type(dtype)]
