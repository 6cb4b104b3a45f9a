import math

import torch
import torch.nn.functional as F
from torch import randn, tensor

from tests.harness import ANY, Case, U, accurate, computed_in, exact

HALVES = (torch.float16, torch.bfloat16)
CPU = {"reference": "cpu"}


def every_value(dtype):
    return torch.arange(2**16).to(torch.int16).view(dtype)


def samples(dtype, count):
    """Ordinary values, then any bit patterns. The size leaves CPU eager no loop tail, which rounds otherwise."""
    return tuple(
        torch.cat([(3 * randn(2**16)).to(dtype), every_value(dtype)[torch.randperm(2**16)]]) for _ in range(count)
    )


def opmath(name, kernel, fn, operands=1, wide=torch.float32, count=None):
    """Scalars stay float32, and the op rounds once."""
    for dtype in HALVES:
        args = (every_value(dtype),) if operands == 1 else samples(dtype, operands)
        yield Case(f"opmath/{name}-{dtype}", kernel, fn, tuple(t[:count] for t in args), expect=computed_in(wide, fn))


def as_eager(name, kernel, fn, operands=1, **rest):
    for dtype in HALVES:
        yield exact(
            f"{name}-{dtype}",
            kernel,
            fn,
            *((every_value(dtype),) if operands == 1 else samples(dtype, operands)),
            **rest,
        )


def trunc(a, b):
    return torch.div(a, b, rounding_mode="trunc")


def remainders(s):
    """Judged in float64: the CPU's vectorised fmod gives NaN where the quotient overflows float32."""
    return lambda x: (x % s, x % -3, torch.remainder(s, x), torch.fmod(x, s))


def divisions(a, b):
    return a // b, a % b, torch.fmod(a, b), trunc(a, b), a / b


def any_size(name, kernel, fn, dtype=torch.float64):
    args = [(randn(n).to(dtype),) for n in (7, 10, 2051)]
    return exact(f"sizes/{name}", kernel, fn, *args[0], dynamic=({0: ANY},), more=args[1:])


EDGES = tensor([1.0, -7, 5.5, 0.0, -0.0, 0.1, 3e38, 1e-40, math.inf, -math.inf, math.nan, 0.3, -2])
INTEGERS = tensor([2**62 + 1, -(2**62) - 3, 7, -7, 6, -1, 1, 2])
MASK = tensor([True, False, True])
DOUBLES = randn(64, dtype=torch.float64)
FUSED = 2 * U[torch.float64]

CASES = [
    *opmath("add", "aten_add", lambda x: (x + 10.3, x + 1e-3, x + 0, x + 70000.0, torch.add(x, 0.7, alpha=0.3))),
    *opmath("sub", "aten_sub", lambda x: (x - 10.3, x - 0, x - tensor(0.1))),
    *opmath("rsub", "aten_rsub", lambda x: (10.3 - x, 0 - x, torch.rsub(x, 10.3, alpha=0.3))),
    *opmath(
        "mul",
        "aten_mul",
        lambda x: (x * 0.1, 1e5 * x, x * 0, x * 1, x * tensor(0.1), tensor(0.1) * x, x.clone().mul_(0.1)),
    ),
    *opmath("div", "aten_div", lambda x: (x / 1e5, x / 0.3, x / 0, torch.div(0.3, x), trunc(x, 0.3))),
    *opmath(
        "aliases", "aten_div", lambda x: (x.divide(1e5), x.true_divide(tensor(3)), x.multiply(0.1), x.subtract(10.3))
    ),
    *opmath("floor", "aten_floor_divide", lambda x: (x // 0.3, x // -3, x // 0)),
    *opmath("alpha", "aten_add", lambda a, b: (a + b, torch.add(a, b, alpha=0.3), torch.sub(a, b, alpha=-3.125)), 2),
    *opmath("two-tensors", "aten_div", lambda a, b: (a * b, a / b, a // b), 2),
    *opmath("lerp", "aten_lerp", lambda a, b, w: (a.lerp(b, 0.3), a.lerp(b, 0.8), a.lerp(b, w)), 3),
    # Ordinary values only: the stated bound leaves out addends that vanish beside the product.
    *opmath("addcmul", "aten_addcmul", lambda a, b, c: (a.addcmul(b, c, value=0.3),), 3, count=2**16),
    *opmath("addcdiv", "aten_addcdiv", lambda a, b, c: (a.addcdiv(b, c, value=0.3), a.addcdiv(b, c)), 3),
    *opmath("pow", "aten_pow", lambda x: (x**2, x**3, x**-1, x**-2, x**0, x**1)),
    # Eager's float32 square root is not correctly rounded, so float64 is the judge.
    *opmath("roots", "aten_pow", lambda x: (x**0.5, x**-0.5), wide=torch.float64),
    # Here the CPU and CUDA kernels both round the scalar, or the quotient, first.
    *(
        Case(
            f"remainders-{dtype}",
            "aten_remainder",
            remainders(0.3),
            (every_value(dtype),),
            expect=computed_in(torch.float64, remainders(tensor(0.3, dtype=dtype).item())),
        )
        for dtype in HALVES
    ),
    *as_eager("trunc", "aten_div", trunc, 2),
    *as_eager(
        "cpu/scalars",
        "aten_add",
        lambda x: (
            x + 10.3,
            10.3 - x,
            x * 0.1,
            tensor(0.1) * x,
            x / 0.3,
            torch.div(0.3, x),
            x + tensor(0.1),
            x**3,
            x**-2,
        ),
        options=CPU,
    ),
    *as_eager(
        "cpu/alpha",
        "aten_add",
        lambda a, b: (torch.add(a, b, alpha=0.3), torch.sub(a, b, alpha=-3.125)),
        2,
        options=CPU,
    ),
    *(
        exact(
            f"cpu/floor-{dtype}",
            "aten_floor_divide",
            torch.floor_divide,
            (50 * randn(2**16)).to(dtype),
            randn(2**16).to(dtype),
            options=CPU,
        )
        for dtype in HALVES
    ),
    *(
        Case(
            f"pow/inexact-{dtype}",
            "aten_pow",
            lambda x: (x**0.3, 0.3**x, x**x),
            ((4 * torch.rand(999)).to(dtype),),
            U[dtype] / 8,
        )
        for dtype in HALVES
    ),
    exact(
        "divisions/float32",
        "aten_remainder",
        lambda a, b: divisions(a[:, None], b),
        EDGES[:6],
        EDGES[[0, 1, 5, 8, 9, 10, 11]],
    ),
    exact("divisions/by-zero", "aten_floor_divide", lambda a, b: divisions(a[:, None], b), EDGES, EDGES[3:5]),
    exact("divisions/float64", "aten_floor_divide", lambda x: divisions(x, 0.1), torch.arange(-40, 40).double() / 10),
    exact("divisions/int64", "aten_fmod", lambda a, b: divisions(a[:, None], b), INTEGERS, INTEGERS),
    exact(
        "divisions/small-integers",
        "aten_div",
        lambda a: (*divisions(a.int(), -3), *divisions(a.byte(), 3)),
        INTEGERS[2:],
    ),
    exact(
        "pow/integers",
        "aten_pow",
        lambda a, e: (a**2, a**13, a**0, 3**e, a[:, None] ** e, a.int() ** 3),
        tensor([-3, -1, 0, 1, 2, 3]),
        tensor([0, 1, 5, 39, -1, -2]),
    ),
    Case(
        "pow/mixed",
        "aten_pow",
        lambda i, x: (i**0.3, i**x, x**i, 0.1 ** x.double()),
        (tensor([1, 2, 3]), torch.rand(3)),
        2 * U[torch.float32],
    ),
    exact(
        "promotion/mixed",
        "aten_rsub",
        lambda m, i, h: (
            1.0 - i,
            m + m,
            m * m,
            m + 1,
            m * 0.5,
            i / 2,
            i * h,
            h + i,
            i.int() + tensor(2),
            h * h.float(),
            torch.add(m, m, alpha=False),
            torch.sub(i, m.long(), alpha=3),
            h.bfloat16() * h,
            i.byte() - 3,
        ),
        MASK,
        tensor([0, 1, 2049]),
        randn(3).half(),
    ),
    accurate(
        "float64/alpha",
        "aten_add",
        lambda x: (torch.add(x * 0.1, x, alpha=0.7), x.lerp(x * x, 0.1)),
        DOUBLES,
        tol=FUSED,
    ),
    exact(
        "float64/scalars",
        "aten_scalar_tensor",
        lambda x: (
            x.clamp(-0.1, 0.3),
            torch.where(x > 0.1, x, 0.1),
            x.masked_fill(x < 0, 0.7),
            torch.full_like(x, 0.1),
            F.pad(x, (1, 1), value=0.1),
            F.hardtanh(x, -0.1, 0.1),
            x.new_full((2,), 0.3),
            x.clone().fill_(0.1),
            F.threshold(x, 0.1, 0.3),
            torch.full((3,), 0.1, dtype=x.dtype),
            x.clamp_min(0.1),
            x == 0.1,
            x.index_fill(0, tensor([1]), 0.1),
            x.scatter(0, tensor([1]), 0.1),
            x.nan_to_num(0.1),
        ),
        torch.cat([DOUBLES, tensor([0.1], dtype=torch.float64)]),
    ),
    accurate(
        "float64/ranges",
        None,
        lambda x: (
            torch.arange(0.1, 0.95, 0.1, dtype=x.dtype) * x[0],
            torch.linspace(0.1, 0.7, 5, dtype=x.dtype) * x[0],
        ),
        DOUBLES,
        tol=8 * U[torch.float64],
    ),
    accurate(
        "arange/no-drift",
        "aten_arange_start_step",
        lambda x: [x * torch.arange(0.1, end, 0.001, dtype=x.dtype) for end in (0.4, 50)],
        randn(1),
        tol=2 * U[torch.float32],
    ),
    exact(
        "clamp/mixed-bounds",
        "aten_clamp",
        lambda x, i: (x.clamp(0, 0.5), x.half().clamp(0.1, 1), x.clamp(2, 0.3), i.clamp(2, 6.5), i.clamp(max=3)),
        EDGES[[0, 1, 5, 8, 10]],
        INTEGERS,
    ),
    accurate(
        "addmm/float64",
        "aten_addmm",
        lambda c, a, b: torch.addmm(c, a, b, beta=0.1, alpha=0.7),
        *randn(3, 4, 4).double(),
        tol=8 * U[torch.float64],
    ),
    accurate(
        "addmm/beta-zero",
        "aten_addmm",
        lambda c, a: torch.addmm(c, a, a, beta=0, alpha=0.7),
        torch.full((4,), math.nan),
        randn(4, 4),
    ),
    exact("addmm/integers", "aten_addmm", lambda a: torch.addmm(a, a, a, beta=2, alpha=3), torch.arange(9).view(3, 3)),
    accurate(
        "baddbmm/float64",
        "aten_baddbmm",
        lambda c, a: (c.baddbmm(a, a, beta=0.1, alpha=0.7), (c / 0).baddbmm(a, a, beta=0)),
        *randn(2, 2, 4, 4).double(),
        tol=8 * U[torch.float64],
    ),
    any_size("integer", "aten_mul", lambda x: (x * x.shape[0], x / x.shape[0], x.shape[0] - x), torch.float32),
    any_size("half", "aten_div", lambda x: (x * x.shape[0], x / x.shape[0], x * (1 / x.shape[0])), torch.float16),
    any_size("truediv", "operator_truediv", lambda x: x * (1 / x.shape[0])),
    any_size("float", "sym_float", lambda x: x * torch.sym_float(x.shape[0] * (2**24 + 1))),
    any_size("sqrt", "sym_sqrt", lambda x: x / torch.sym_sqrt(x.shape[0])),
    any_size("pow", "operator_pow", lambda x: x * (x.shape[0] * 4099) ** 2.0),
    any_size("mul", "operator_mul", lambda x: x + x.shape[0] * 0.1),
    any_size("add", "operator_add", lambda x: x * (x.shape[0] + 0.1)),
    any_size("sub", "operator_sub", lambda x: x * (0.1 - x.shape[0])),
    any_size("neg", "operator_neg", lambda x: x * -(x.shape[0] / 3)),
    any_size("floordiv", "operator_floordiv", lambda x: x * ((8 - x.shape[0]) // 3)),
    any_size("compare", "operator_compare", lambda x: x * torch.scalar_tensor((x * 0 + 0.1).max().item() > 0.1)),
    any_size("max", "sym_extreme", lambda x: x * torch.sym_max(x.shape[0], 9) * torch.sym_min(x.shape[0] / 3, 3.1)),
    any_size("floor", "python_math_floor", lambda x: x * math.floor(x.shape[0] * 0.999999999)),
    any_size("ceil", "python_math_ceil", lambda x: x * math.ceil(x.shape[0] * 1.000000001)),
    any_size("trunc", "python_math_trunc", lambda x: x * torch.sym_int(x.shape[0] * -0.999999999)),
]
