"""Random small programs: eager, the unoptimised export and the optimised one must give the same bits."""

import random

import pytest
import torch
from torch import tensor

import faithful_ops
from tests.harness import Call, assert_matches, export, op_types, runners

AWKWARD = [0, 1, -1, 2, 0.1, -0.3, 1e-9, 1e-8, 1e-50, 1.000005, 0.999995, 1 + 1e-9, 3, 2049, 0.5, 1e4]
TYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
ROWS = tensor([0, 1, 2, 3])


def exact_product(a, b):
    """Small whole numbers add up exactly in any order. The result is still too long for a half type."""
    a, b = ((x.nan_to_num().clamp(-4, 4) * 15.5).round() for x in (a, b))
    return a @ b.to(a.dtype).T.repeat(1, 16)


# Each takes two earlier values, two constants and a dtype, and gives a [4, 64] value.
STEPS = [
    lambda a, b, c, d, t: a + c,
    lambda a, b, c, d, t: c - a,
    lambda a, b, c, d, t: a - c,
    lambda a, b, c, d, t: a * c,
    lambda a, b, c, d, t: a / (c or 7),
    lambda a, b, c, d, t: a + b,
    lambda a, b, c, d, t: a * b,
    lambda a, b, c, d, t: a - b,
    lambda a, b, c, d, t: a / (b.abs() + 0.25),
    lambda a, b, c, d, t: torch.add(a, b, alpha=-2),
    lambda a, b, c, d, t: a.clamp(min(c, d), max(c, d)),
    lambda a, b, c, d, t: a.clamp(max=c).relu(),
    lambda a, b, c, d, t: a.to(t),
    lambda a, b, c, d, t: a.to(t).to(a.dtype),
    lambda a, b, c, d, t: a.T.reshape(4, 64),
    lambda a, b, c, d, t: torch.cat([a[:, 31:], a[:, :31]], 1),
    lambda a, b, c, d, t: a.index_put((ROWS,), b.to(a.dtype), accumulate=True),
    lambda a, b, c, d, t: exact_product(a, b),
]


def random_program(seed):
    rng = random.Random(seed)
    steps = [
        (
            rng.choice(STEPS),
            rng.randrange(max(0, k - 1), k + 2),
            rng.randrange(k + 2),
            *rng.choices(AWKWARD, k=2),
            rng.choice(TYPES),
        )
        for k in range(12)
    ]
    kept = sorted({len(steps) + 1, *rng.sample(range(2, len(steps) + 2), 4)})

    def program(*inputs):
        values = list(inputs)
        for step, a, b, *rest in steps:
            values.append(step(values[a], values[b], *rest))
        return [values[k] for k in kept]

    torch.manual_seed(seed)
    return program, tuple((3 * torch.randn(4, 64)).to(TYPES[seed % 4]) for _ in range(2))


def without_signed_zeros(tensors):
    """Max and Min may return either of two zeros."""
    return [t + 0.0 for t in tensors]


@pytest.mark.parametrize("seed", range(24))
def test_random_program(seed, provider):
    program, args = random_program(seed)
    want = without_signed_zeros(program(*args))
    for optimize in (False, True):
        for run in runners(export(program, args, optimize=optimize, reference="cpu"), provider):
            assert_matches(without_signed_zeros(run(args)), want)


def test_a_later_optimize_is_as_safe(provider):
    def fn(x, h):
        return (x + 1e-9).clamp(0, 1).clamp(2, 3), x + 1e-9, exact_product(h, h).float()

    args = tensor([0.0, 1.0]), torch.randn(4, 64).half()
    with faithful_ops.register():
        program = torch.onnx.export(Call(fn), args, dynamo=True, optimize=False, verbose=False)
        program.optimize()
        size = len(program.model.graph)
        program.optimize()
    assert len(program.model.graph) == size
    for run in runners(program.model_proto, provider):
        assert_matches(run(args), fn(*args))


def block(dtype):
    layers = torch.nn.Conv1d(4, 4, 3, padding=1), torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.LayerNorm(8)
    return torch.nn.Sequential(*layers).to(dtype).eval(), (torch.randn(2, 4, 8).to(dtype),)


def test_float32_graphs_get_no_casts():
    ours, stock = ([node.op_type for node in export(*block(torch.float32), stock=s).graph.node] for s in (False, True))
    assert ours == [*stock[:-1], "Constant", "ReduceMean", "Sub", stock[-1]]  # The norm's input is centred first.


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_weights_keep_their_type_and_products_are_in_float32(dtype):
    program = faithful_ops.export(*block(dtype), verbose=False)
    graph = program.model.graph
    half = {torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16"}[dtype]
    assert {graph.initializers[name].dtype.name for name in ("0.weight", "1.weight", "1.bias", "3.weight")} == {half}
    products = {node.inputs[1].dtype.name for node in graph if node.op_type in ("Conv", "Gemm", "MatMul")}
    assert products == {"FLOAT"}


def test_skipping_rounding_gives_the_lean_graph():
    x = torch.randn(8).half()
    assert op_types(export(lambda a, b: ((a * b + a) * b).relu(), (x, x + 1), skip=["rounding"])) == {
        "Add",
        "Mul",
        "Relu",
    }
