"""Complex rules. test_complex_functions.py covers the edges of the elementwise ones."""

import math

import torch
import torch.nn.functional as F

from tests.harness import ANY, Case, accurate, exact

C64, C128 = torch.complex64, torch.complex128


def z(*shape, dtype=C64):
    return torch.randn(shape, dtype=dtype)


def on_matrices(make, name, kernel, fn, count=1, dtype=C64, any_shape=False, **rest):
    """With `any_shape`, the file is run on other sizes too. That takes several times as long to export."""
    first, *more = (tuple(z(*shape, dtype=dtype) for _ in range(count)) for shape in ((4, 6), (7, 5), (3, 9)))
    if any_shape:
        rest.update(dynamic=({0: ANY, 1: ANY},) * count, more=more)
    return make(f"complex/{name}", kernel, fn, *first, **rest)


def moved(name, kernel, fn, count=1, **rest):
    return on_matrices(exact, name, kernel, fn, count, **rest)


def computed(name, kernel, fn, count=1, **rest):
    return on_matrices(accurate, name, kernel, fn, count, **rest)


def fixed(name, kernel, fn, *args, **rest):
    return accurate(f"complex/{name}", kernel, fn, *args, **rest)


def views(x):
    return (
        x[1], x[:, -1], x[1:, ::2], x.mT, x[None, :, None], x.reshape(-1), x[0].expand(3, -1), x.flip(-1),
        x.repeat(2, 1, 2), x.narrow(-1, 1, 2), F.pad(x, (1, -1, 2, 0)), torch.stack([x, x], -1),
        *x[:, :4].split([1, 3], -1), x.index_select(-1, torch.tensor([2, 0])), x.mT.reshape(-1), x[:, :0].reshape(0, 3),
    )  # fmt: skip


def written(x, y):
    out = torch.zeros(x.shape[0] + 1, x.shape[1], dtype=x.dtype)
    out[1:, :2] = x[:, :2]
    out[0] = y.real[0]
    out[2, 3] = 2 - 1j
    out[:, 4].imag = 5.0
    out[1:, 2] += y[:, 0]
    out.conj()[0, :2] = y[1, :2]
    return out


def masked(x, y):
    keep = x.real > 0
    return torch.where(keep, x, y.imag), torch.where(keep, 1j, y.real), x.masked_fill(keep, 2j), x.tril(), x.diagonal()


def scattered(x, y):
    at = torch.tensor([[0, 2], [1, 1]])
    return (
        x.scatter(0, at, y), x.scatter_add(1, at, y), x.scatter(0, at, 1j),
        torch.scatter(x, 1, at, y, reduce="multiply"),
    )  # fmt: skip


def branches(x, y):
    return torch.cond(x.real.sum() > y.real.sum(), lambda a, b: a * b.conj(), lambda a, b: (a + 1j * b).exp(), (x, y))


def spectral_layer(x, w):
    spectrum = torch.fft.rfft2(x)
    out = torch.zeros(x.shape[0], w.shape[1], *spectrum.shape[2:], dtype=spectrum.dtype)
    out[:, :, :3, :3] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, :3, :3], w)
    return torch.fft.irfft2(out, s=x.shape[-2:])


def convolutions(x, w, b):
    options = {"stride": (2, 1), "padding": (1, 2), "dilation": (3, 2), "groups": 2}
    return (
        F.conv2d(x, w, b, **options),
        F.conv2d(x[0], w, groups=2, padding="same"),
        F.conv_transpose2d(x, w, b, output_padding=(2, 1), **options),
        F.conv1d(x[..., 0], w[..., 0], groups=2),
    )


def noise_statistics(x):
    """Five standard errors of 40,000 draws are 0.025."""
    noise, uniform = torch.randn_like(x), torch.rand_like(x)
    errors = noise.mean(), noise.abs().square().mean() - 1, (noise * noise).mean(), uniform.mean() - (0.5 + 0.5j)
    return [error.abs() < 0.04 for error in errors]


def expert_products(input: torch.Tensor, weight: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    owner = torch.bucketize(torch.arange(len(input)), offs, right=True)
    return torch.einsum("si,sio->so", input, F.pad(weight, (0, 0, 0, 0, 0, 1))[owner])


if not hasattr(torch.ops.transformers, "grouped_mm_fallback"):
    torch.library.custom_op("transformers::grouped_mm_fallback", expert_products, mutates_args=()).register_fake(
        lambda input, weight, offs: input.new_empty(input.shape[0], weight.shape[2])
    )

EDGES = torch.tensor([0.0, -0.0, 1, -2, math.inf, -math.inf, math.nan])
EDGE_PAIRS = torch.view_as_complex(torch.cartesian_prod(EDGES, EDGES))
AXES = torch.cartesian_prod(torch.tensor([-2, -0.5, 0.5, 2]), torch.tensor([0.0, -0.0]))
ON_AND_OFF_THE_CUTS = torch.cat([torch.view_as_complex(torch.cat([AXES, AXES.flip(1)])), z(40)])
PLACES = torch.tensor([[3, 0], [-1, 3]])
SPARSE = z(4, 6) * (torch.rand(4, 6) < 0.5)
WELL_POSED = z(2, 4, 4).triu().flip(-2) + 3 * torch.eye(4).flip(0)
FUNCTIONS = (
    "exp", "exp2", "expm1", "log", "log1p", "sqrt", "rsqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh",
    "asin", "acos", "atan", "asinh", "acosh", "atanh", "sigmoid", "sinc", "reciprocal", "angle",
)  # fmt: skip

CASES = [
    moved("views", "on_the_pair", views, any_shape=True),
    moved("views-of-parts", "on_the_pair", lambda x: views(x.conj()), dtype=C128),
    moved("writes", "copy", written, 2),
    moved("masks", "on_each_part", masked, 2),
    moved("mixed-cat", "concatenate", lambda x: torch.cat([x, x.real, torch.empty(0), x.to(C128)], -1), any_shape=True),
    moved("squeeze", "squeeze", lambda x: (x[:1].squeeze(), x[:1, :1].squeeze(-1), x[:2].squeeze(0)), any_shape=True),
    moved(
        "pad",
        "pad",
        lambda x: [F.pad(x, (2, -1), mode) for mode in ("reflect", "replicate", "circular")],
        any_shape=True,
    ),
    moved("roll", None, lambda x: x.conj().roll((1, -2), (0, 1)), any_shape=True),
    moved("clone", "unchanged", lambda x: (x, x.clone(), x.mT.contiguous())),
    moved("conjugate", "conjugate", lambda x: (x.conj(), x.mH, x.conj().conj(), x.conj_physical().real)),
    moved("imag-of-conjugate", "negated_view", lambda x: (x.conj().imag, x.conj().imag.mT.reshape(-1) * 2)),
    moved(
        "index", "index", lambda x: (x[[2, 0]], x[:, PLACES], x[[0, 1], [2, 3]], x[x.real > 0].conj()), any_shape=True
    ),
    computed(
        "data-dependent-size",
        "masked_select",
        lambda x: x.masked_select(x.real > 0) * x.imag[x.real > 0].sum(),
        any_shape=True,
    ),
    moved("gather", "gather", lambda x: (x.gather(1, PLACES.abs()), x[0].gather(0, PLACES[:0]))),
    moved("take", "take", lambda x: x.take(PLACES)),
    computed("put", "put", lambda x: x.put(PLACES, x[:2, :2], accumulate=True)),
    exact("complex/diagonal-scatter", "diagonal_scatter", lambda x, d: x.diagonal_scatter(d, 1), z(3, 4), z(3)),
    computed("index-add", "index_add", lambda x: x.index_add(0, torch.tensor([1, 1]), x[:2], alpha=2j)),
    computed("scatter", "scatter", scattered, 2),
    exact("complex/nonzero", "nonzero", lambda x: (x.nonzero(), x[0, 0].nonzero()), SPARSE),
    exact("complex/nonzero-static", "nonzero_static", lambda x: [x.nonzero_static(size=n) for n in (3, 30)], SPARSE),
    exact(
        "complex/repeat-interleave",
        "repeated_indices",
        lambda x, n: x.repeat_interleave(n, 0, output_size=5),
        z(4, 2),
        torch.tensor([0, 3, 2, 0]),
    ),
    moved("casts", "convert", lambda x: (x.to(C128), x.real.to(C128), x.double(), x.bool(), x.real.long().cfloat())),
    exact("complex/view-as-type", "reinterpret", lambda x: x.view(torch.float32).flip(-1).view(C64), z(3, 4)),
    moved(
        "filled",
        "filled",
        lambda x: (
            torch.ones_like(x),
            torch.full_like(x.real, 0.1j, dtype=C128),
            x.new_zeros(x.shape[1], 2),
            torch.zeros_like(x, dtype=torch.int32),
            torch.full((), 1 - 2j),
            x.new_full((2,), 3),
        ),
        any_shape=True,
    ),
    moved("eye", "eye", lambda x: torch.eye(*x.shape, dtype=C64), any_shape=True),
    computed(
        "linspace",
        "spaced",
        lambda x: (x[0] * torch.linspace(1j, 2 - 1j, 6), x[0, 0] * torch.logspace(0, 1j, 3)),
    ),
    computed("polar", "polar", lambda x: torch.polar(x.real[:1], x.imag)),
    exact("complex/random", "random", noise_statistics, z(200, 200)),
    computed(
        "sums",
        "add",
        lambda x, y: (
            x + y[0],
            x - y.real,
            1j - x,
            x.real + 2j,
            x.add(y, alpha=1j),
            x.imag.sub(y, alpha=0.3),
            x + x.shape[0],
            x.real.long() + y,
        ),
        2,
    ),
    computed(
        "products",
        "multiply",
        lambda x, y: (x * y[:, :1], x.real * y, 1j * x.real, x * x.shape[1] ** -0.5),
        2,
        any_shape=True,
    ),
    computed("scalars-in-double", "multiply", lambda x: (x * (0.1 + 0.7j) + 0.3j) / 0.9, dtype=C128, tol=1e-15),
    Case("complex/promotion", None, lambda x, s: (x * s, x.real * s, s + 1j), (z(3), z(dtype=C128)), 1e-6),
    computed("quotients", "divide", lambda x, y: (x / y, x / y.real, x.real / y, x / 3j, x / x.shape[1]), 2),
    computed("addcmul", "add_scaled", lambda x, y: (x.addcmul(x, y, value=2j), x.addcdiv(y, x)), 2),
    computed("lerp", "lerp", lambda x, y: (x.lerp(y, 0.3), x.lerp(y, x)), 2),
    computed("abs", "absolute", torch.abs),
    *(
        fixed(f"{name}-of-large", name, fn, torch.tensor([3e25 + 4e25j, -1e30j]))
        for name, fn in (("absolute", torch.abs), ("reciprocal", torch.reciprocal), ("divide", lambda x: x / x.conj()))
    ),
    computed("sgn", "direction", lambda x: (x * (x.real > 0)).sgn()),
    exact("complex/equality", "compare", lambda x: (x == x[:, None], x != 1, x.real == x), EDGE_PAIRS),
    exact("complex/classes", "classify", lambda x: (x.isnan(), x.isinf(), x.isfinite()), EDGE_PAIRS),
    exact(
        "complex/isclose",
        "isclose",
        lambda x: x.isclose(x[:, None], rtol=0.6, equal_nan=True),
        EDGE_PAIRS,
        # Eager does not broadcast these by itself in torch 2.7.
        expect=lambda x: torch.isclose(*torch.broadcast_tensors(x, x[:, None]), rtol=0.6, equal_nan=True),
    ),
    Case("complex/nan-to-num", "nan_to_num", lambda x: x.nan_to_num(7.0, 8.0, -9.0), (EDGE_PAIRS,), 1e-9),
    exact("complex/truth", "on_truth_values", lambda x: (x.any(0), x.all(), x.logical_xor(x[0].real)), SPARSE),
    *(
        fixed(name, name, getattr(torch, name), ON_AND_OFF_THE_CUTS, forbid=("Atan", "Sinh", "Cosh"))
        for name in FUNCTIONS
    ),
    fixed("other-bases", "log_to_a_base", lambda x: (x.log2(), x.log10()), z(40)),
    fixed(
        "powers", "power", lambda x, y: (x**y, x**2, x**-0.5, x**1.7, 2**x, x.real**1j, (x * 0) ** 2.5), z(40), z(40)
    ),
    fixed("silu", "silu", F.silu, z(40)),
    fixed("logaddexp", "logaddexp", lambda x, y: torch.logaddexp(x + 200, y + 200), z(40), z(40)),
    computed(
        "sum", "total", lambda x: (x.sum(), x.sum(dim=()), x.sum(-1, True), x.real.sum(0, dtype=C64)), any_shape=True
    ),
    computed("mean", "mean", lambda x: (x.mean(), x.mean(dim=()), x.mean(-1), x[0, 0].mean(0)), any_shape=True),
    computed("cumsum", "running_total", lambda x: x.cumsum(-1)),
    Case(
        "complex/accumulated-phase",
        "cumsum",
        lambda x: torch.polar(x, (100 * x).cumsum(0)),
        (torch.rand(4000),),
        1e-6,
    ),
    fixed("prod", "product", lambda x: (x.prod(), x.prod(-1, True), x[:0].prod(0)), z(3, 7)),
    computed("prod-any-shape", "product", lambda x: (x.prod(), x.tril().prod(0)), any_shape=True),
    fixed("cumprod", "running_product", lambda x: x.cumprod(-1), z(3, 7)),
    computed("cumprod-any-shape", "running_product", lambda x: x.tril().cumprod(-1), any_shape=True),
    computed("logsumexp", "logsumexp", lambda x: (x + 200).logsumexp(-1)),
    fixed("logcumsumexp", "logcumsumexp", lambda x: (5 * x).logcumsumexp(-1), z(30, 4)),
    computed(
        "moments", "moments", lambda x: (x.var(), *torch.std_mean(x, -1, correction=0, keepdim=True)), any_shape=True
    ),
    computed("norms", "vector_norm", lambda x: (x.norm(), x.norm(1, -1), x.norm(math.inf), F.normalize(x))),
    computed("covariance", None, lambda x: (x.cov(), x.cov(aweights=x[0].abs()), x.corrcoef())),
    computed(
        "matmul", "matrix_product", lambda x, y: (x @ y.mH, x @ y[0], x[0] @ y[0], x[None] @ y.mT), 2, any_shape=True
    ),
    computed("einsum", None, lambda x, y: (torch.einsum("ij,kj,kl->il", x, y, x), torch.einsum("ij,ij", x, y)), 2),
    computed("vdot", "vdot", lambda x, y: x[0].vdot(y[0]), 2),
    computed("linear", "linear", lambda x, y: F.linear(x, y, y[:, 0]), 2),
    computed(
        "addmm", "add_product", lambda x, y: (x[:, :1].addmm(x, y.mT, beta=2j, alpha=3), x.addr(y[:, 0], y[0])), 2
    ),
    computed("cross", "cross", lambda x, y: torch.linalg.cross(x[:, :3], y[:, :3]), 2),
    fixed("convolutions", "conv", convolutions, z(2, 4, 9, 8), z(4, 2, 3, 3), z(4)),
    fixed(
        "convolutions-in-double",
        "conv",
        convolutions,
        z(2, 4, 9, 8, dtype=C128),
        z(4, 2, 3, 3, dtype=C128),
        z(4, dtype=C128),
        tol=1e-14,
    ),
    fixed(
        "inverse",
        "aten_linalg_inv_ex",
        lambda a: (a.inverse(), torch.linalg.inv_ex(a[0].tril(-1)).info > 0),
        WELL_POSED,
    ),
    fixed(
        "solve",
        "aten__linalg_solve_ex",
        lambda a, b: (torch.linalg.solve(a, b), torch.linalg.solve(a, b[0, :, 0])),
        WELL_POSED,
        z(2, 4, 3),
    ),
    # Each of up to 5 squarings doubles the error.
    fixed(
        "matrix-exp",
        "aten_linalg_matrix_exp",
        torch.linalg.matrix_exp,
        z(3, 4, 4) * torch.tensor([0.01, 1, 4]).view(3, 1, 1),
        tol=4e-6,
    ),
    computed("cond", None, lambda x, y: (branches(x, y), branches(y, x)), 2),
    fixed(
        "spectral-layer",
        None,
        spectral_layer,
        torch.randn(2, 3, 8, 10),
        z(3, 5, 3, 3),
        dynamic=({0: ANY, 2: ANY, 3: ANY}, None),
        more=[(torch.randn(3, 3, 7, 9), z(3, 5, 3, 3))],
    ),
    fixed(
        "fft-family-alone",
        None,
        lambda x: (
            torch.fft.hfft(x, 20),
            torch.fft.ihfft(x.real),
            torch.fft.ifft(x, 5),
            torch.stft(x, 4, return_complex=True),
        ),
        z(2, 9),
        options={"only": "fft"},
    ),
    fixed(
        "complex-family-alone",
        None,
        lambda x: (x.abs(), x.angle(), x.log() / x.conj()),
        z(9),
        options={"only": "complex"},
    ),
    fixed("atan2", "aten_atan2", torch.atan2, torch.randn(40), torch.randn(3, 1), forbid=("Atan",)),
    exact("complex/angle-of-real", "aten_angle", torch.angle, EDGES),
    fixed(
        "experts",
        "transformers_grouped_mm_fallback",
        lambda *args: torch.ops.transformers.grouped_mm_fallback(*args),
        torch.randn(7, 3),
        torch.randn(3, 3, 4),
        torch.tensor([2, 2, 6], dtype=torch.int32),
    ),
]
