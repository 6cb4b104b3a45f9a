"""tests/test_math.py measures the elementwise functions point by point. These rows hold their types and shapes."""

import math

import torch
import torch.nn.functional as F
from torch import randn, special, tensor

from tests.harness import ANY, Case, U, accurate, computed_in, exact

INF, NAN = math.inf, math.nan
EDGES = tensor([0.0, -0.0, 1e-40, -0.5, 2.5, -150, 250, 3e38, INF, -INF, NAN])
WITH_NAN = tensor([[1, NAN, 2], [NAN, 1, NAN], [1, 2, NAN], [INF, -INF, 0], [-INF, -INF, -INF], [3, 1, 2]])
X, UNIT = 3 * randn(64), torch.rand(64)
HUGE = tensor([1e300, -1e300, INF, -INF, NAN, 0], dtype=torch.float64)
# 4 ULP are up to 8 unit roundoffs, and float64 eager, the judge here, has 2 of its own.
FLOAT32, FLOAT64 = 8 * U[torch.float32], 10 * U[torch.float64]


def both_types(kernel, fn, *args):
    def call(*args):
        return fn(*args[: len(args) // 2]), fn(*args[len(args) // 2 :])

    return Case(f"math/{kernel}", kernel, call, (*args, *(x.double() for x in args)), FLOAT32)


def float64(kernel, fn, *args):
    return Case(f"math/{kernel}", kernel, fn, tuple(x.double() for x in args), FLOAT64)


def in_half(x):
    return (
        x.log1p(),
        x.expm1(),
        x.erfc(),
        F.logsigmoid(x),
        x.logaddexp(-x),
        x.hypot(x),
        x.copysign(-x),
        x.amax(0),
        x.sinh(),
    )


def extremes(value, index, both):
    return lambda x: (
        value(x, 1),
        value(x),
        value(x, (0, 1), True),
        index(x, 1),
        index(x),
        index(x, None, True),
        index(x[:1].long().clamp(0, 1), None, True),
        both(x),
        value(x[5, 0], 0),
        value(x > 1, 0),
    )


def long_rows(n):
    return (torch.linspace(-500, 500, n).expand(2, n) + randn(2, n),)


def matrices(n):
    a = randn(2, n, n)
    return (30 * a @ a.mT / n + 30 * torch.eye(n),)


CASES = [
    accurate(
        "math/tiny",
        "aten_log1p",
        lambda x: (x.log1p() / x, special.log1p(x) / x, special.xlog1py(1 / x, x)),
        tensor([1e-30, 1e-9, -3e-8, 1e-4, 0.5]),
        tol=2 * FLOAT32,
    ),
    accurate(
        "math/expm1",
        "aten_expm1",
        lambda x: (x.expm1() / x, special.expm1(x) / x),
        tensor([1e-30, -3e-8, 0.4, 3]),
        tol=2 * FLOAT32,
    ),
    accurate(
        "math/logsigmoid",
        "aten_log_sigmoid",
        lambda x: (-F.logsigmoid(x)).log(),
        tensor([-200.0, -30, 0, 30]),
        tol=2 * FLOAT32,
    ),
    accurate(
        "math/losses",
        "aten_log_sigmoid",
        lambda x, y: (
            F.binary_cross_entropy_with_logits(x, y),
            F.multilabel_soft_margin_loss(x[None], y[None]),
            F.binary_cross_entropy(y * 1e-9, y * 0),
            F.soft_margin_loss(x.abs() / 9 + 20, y * 0 + 1),
        ),
        50 * X,
        UNIT,
        tol=64 * U[torch.float32],
    ),
    accurate(
        "math/erfc",
        "aten_erfc",
        lambda x: (x.erfc().log(), special.log_ndtr(-x)),
        tensor([-1.0, 3, 5, 8]),
        tol=2 * FLOAT32,
    ),
    exact(
        "math/powers-of-2",
        "aten_log2",
        lambda x: (x.log2(), x.double().log2()),
        torch.arange(-149, 128).double().exp2().float(),
    ),
    exact(
        "math/powers-of-10", "aten_log10", lambda x: (x.log10(), x.double().log10()), (10 ** torch.arange(11)).float()
    ),
    Case(
        "math/integers",
        "aten_sinc",
        lambda i: (
            i.log1p(),
            i.expm1(),
            i.erfc(),
            (i * 0).sinc(),
            i.log2(),
            i.cosh(),
            i.xlogy(i),
            special.erfcx(i),
            i.copysign(-i),
            (i > 1).sinh(),
            i.logit(),
            i.trunc(),
            i.sign(),
            i.signbit(),
        ),
        (torch.arange(5),),
        FLOAT32,
    ),
    *(
        Case(
            f"math/{dtype}", "aten_hypot", in_half, (UNIT.to(dtype),), U[dtype] / 4, computed_in(torch.float32, in_half)
        )
        for dtype in (torch.float16, torch.bfloat16)
    ),
    both_types("aten_logaddexp", lambda a, b: a[:, None].logaddexp(b), 300 * X, tensor([INF, -INF, NAN, 100])),
    both_types("aten_logaddexp2", torch.logaddexp2, 300 * X, 300 * X + 1),
    both_types("aten_logit", lambda x: (x.logit(), x.logit(0.1)), torch.cat([UNIT, EDGES])),
    both_types(
        "aten_xlogy", lambda x: (x[:, None].xlogy(x), x.xlogy(0.3), torch.xlogy(0.3, x)), EDGES[[0, 3, 4, 8, 10]]
    ),
    both_types("aten_sinh", torch.sinh, X),
    both_types("aten_cosh", torch.cosh, X),
    both_types("aten_special_erfcx", special.erfcx, 9 * X.abs()),
    accurate("math/aten_celu", "aten_celu", lambda x: F.celu(x, 1e6), X, tol=FLOAT32),
    *(float64(f"aten_{name}", getattr(torch, name), X) for name in ("atan", "asinh", "erf", "deg2rad", "rad2deg")),
    *(float64(f"aten_{name}", getattr(torch, name), X / 6) for name in ("asin", "acos", "atanh")),
    *(
        float64(f"aten_{name}", getattr(F, name), X)
        for name in ("selu", "mish", "hardsigmoid", "hardswish", "leaky_relu")
    ),
    float64("aten_acosh", torch.acosh, X),
    float64("aten_softplus", lambda x: F.softplus(x, 0.7, 2.1), X),
    float64("aten_gelu", lambda x: (F.gelu(x), F.gelu(x, approximate="tanh")), X),
    float64("aten_prelu", lambda x, w: (F.prelu(x.view(2, 4, 8), w), F.prelu(x[0], w[:1])), X, X[:4]),
    *(
        exact(f"math/aten_{name}", f"aten_{name}", getattr(torch, name), EDGES)
        for name in ("signbit", "sign", "trunc", "frac")
    ),
    *(
        exact(f"math/aten_{name}", f"aten_{name}", getattr(torch, name), HUGE)
        for name in ("isinf", "isposinf", "isneginf")
    ),
    exact(
        "math/copysign", "aten_copysign", lambda x: (x[:, None].copysign(x), x.copysign(-2), x.copysign(-0.0)), EDGES
    ),
    exact("math/heaviside", "aten_heaviside", lambda x: x[:, None].heaviside(x), EDGES),
    exact(
        "math/round",
        "aten_round_decimals",
        lambda x: (x.round(decimals=-1), x.round(decimals=-3)),
        torch.arange(0.0, 9e4, 5),
    ),
    exact("math/amax", "aten_amax", extremes(torch.amax, torch.argmax, torch.max), WITH_NAN),
    exact("math/amin", "aten_amin", extremes(torch.amin, torch.argmin, torch.min), WITH_NAN.double()),
    exact("math/max", "aten_max_dim", lambda x: (*x.max(1), *x.max(0, True)), WITH_NAN),
    exact("math/min", "aten_min_dim", lambda x: (*x.min(-1), *x.min(0, True)), WITH_NAN.half()),
    exact("math/argmax", "aten_argmax", lambda x: x.argmax(0, True), WITH_NAN),
    exact("math/argmin", "aten_argmin", lambda x: (x.argmin(0), x[0, 0].argmin(0)), WITH_NAN),
    accurate(
        "math/logcumsumexp",
        "aten_logcumsumexp",
        lambda x, y: (x.logcumsumexp(-1), y.logcumsumexp(0), y.logcumsumexp(1)),
        *long_rows(37),
        WITH_NAN[3:],
        tol=FLOAT32,
    ),
    accurate(
        "math/logcumsumexp-any-size",
        "aten_logcumsumexp",
        lambda x: x.logcumsumexp(1),
        *long_rows(5),
        tol=FLOAT32,
        dynamic=({1: ANY},),
        more=[long_rows(n) for n in (2, 64, 65)],
    ),
    accurate(
        "math/logdet",
        "aten_logdet",
        torch.logdet,
        *matrices(3),
        tol=FLOAT32,
        dynamic=({1: ANY, 2: ANY},),
        more=[matrices(60), (matrices(60)[0] / 1e4,)],
    ),
    accurate(
        "math/logdet-signs",
        "aten_logdet",
        lambda a: (a.logdet(), (a * 0).logdet(), a[:, :0, :0].logdet()),
        randn(16, 4, 4),
        tol=FLOAT32,
    ),
]
