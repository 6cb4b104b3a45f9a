"""`target="cuda"`: native half types, and the rules of PyTorch's CUDA kernels. Values come from the model of CUDA."""

import collections

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from faithful_ops.targets import TARGETS
from tests.cases.arithmetic import HALVES, every_value
from tests.harness import ANY, U, assert_matches, export, metadata, op_types
from tests.placement import data_nodes
from tests.targets.cuda_model import cuda_model, in_tf32
from tests.targets.drafts import from_draft, keeping_draft


def on_data(model):
    return collections.Counter(node.op_type for node in data_nodes(model.graph, {x.name for x in model.graph.input}))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.heads, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.feed = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x):
        q, k, v = self.heads(self.norm(x)).unflatten(2, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + 0.5 * self.feed(x)


@pytest.mark.parametrize(
    ("dtype", "opset", "dynamic"), [(torch.float16, 20, None), (torch.bfloat16, 23, ({0: ANY, 1: ANY},))]
)
def test_a_half_transformer_has_no_more_nodes_than_the_stock_export(dtype, opset, dynamic):
    block, x = Block().to(dtype).eval(), randn(2, 6, 32).to(dtype)
    ours = export(block, (x,), dynamic, opset=opset, target="cuda")
    counts, stock = on_data(ours), on_data(export(block, (x,), dynamic, stock=True, opset=opset))
    assert counts.total() <= stock.total() and "Cast" not in counts, (counts, stock)
    assert counts["Attention"] == (opset == 23)
    # Both round some 20 times, and not at the same places inside attention.
    assert_matches(cuda_model(ours)([x]), block(x), 4 * U[dtype])


@pytest.mark.parametrize("dtype", HALVES)
def test_only_ops_that_would_round_otherwise_are_widened(dtype):
    def native(x):
        return (x * x + 2).relu() / 4, torch.where(x > 0.5, x, -x), x.exp(), x.clamp(-1, 1).chunk(2)[0]

    x = randn(64).to(dtype)
    model = export(native, (x,), target="cuda")
    # CUDA has no comparison or Clip in bfloat16.
    assert on_data(model)["Cast"] == (0 if dtype == torch.float16 else 2)
    assert_matches(cuda_model(model)([x]), native(x))
    model = export(lambda x: (x * 0.1, F.silu(x), x.cumsum(0)), (x,), target="cuda")
    assert on_data(model)["Cast"] == 4


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
def test_a_scalar_divisor_is_a_reciprocal(dtype):
    def divisions(x):
        return x / 13, x / 0.3, x / x.shape[0], torch.div(x, 41, rounding_mode="trunc"), x / x[-1]

    x = torch.arange(1, 1002).to(dtype)
    wide = x.float()
    want = wide * (1 / 13), wide * (1 / 0.3), wide * (1 / 1001), (wide * (1 / torch.tensor(41.0))).trunc(), x / x[-1]
    assert not torch.equal(want[3], (wide / 41).trunc())
    run = cuda_model(export(divisions, (x,), ({0: ANY},), target="cuda"))
    assert_matches(run([x]), [y.to(dtype) for y in want])


def test_the_cpu_reference_still_divides():
    x = torch.arange(1.0, 1002)
    assert_matches(cuda_model(export(lambda x: x / 13, (x,), target="cuda", reference="cpu"))([x]), x / 13)


def test_value_scales_the_product_and_the_quotient():
    def scaled(a, b, c):
        return a.addcmul(b, c, value=0.3), a.addcdiv(b, c, value=0.3)

    a, b, c = randn(3, 4096)
    run = cuda_model(export(scaled, (a, b, c), target="cuda"))
    assert_matches(run([a, b, c]), (a + 0.3 * (b * c), a + 0.3 * (b / c)))


def test_a_half_cube_rounds_twice():
    x = every_value(torch.float16)
    run = cuda_model(export(lambda x: (x**3, x**-2), (x,), target="cuda"))
    assert_matches(run([x]), (x * x * x, (x * x).reciprocal()))


def test_the_models_own_products_stay_as_they_are():
    x = randn(8, 8)
    model = export(lambda x: x @ x, (x,), target="cuda")
    assert op_types(model) == {"MatMul"}
    rounded = torch.tensor(in_tf32(x.numpy()))
    assert_matches(cuda_model(model)([x]), rounded @ rounded, 1e-6)


def but_for_names(model):
    values = [*model.graph.input, *model.graph.initializer]
    names = [*(value.name for value in values), *(name for node in model.graph.node for name in node.output)]
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        attribute.t.name = ""
    nodes = [(node.op_type, list(node.attribute), [*map(names.index, node.input)]) for node in model.graph.node]
    return nodes, [tensor.raw_data for tensor in model.graph.initializer], metadata(model)


def test_a_file_from_a_draft_is_the_file_from_an_export():
    def fn(x):
        return (x.half() + 1).float().clamp(0, 1).round()

    with keeping_draft(fn):
        export(fn, (randn(4),))
    for target in TARGETS:
        assert but_for_names(from_draft(fn, target)) == but_for_names(export(fn, (randn(4),), target=target))
    with keeping_draft(torch.log10):
        export(torch.log10, (randn(4),))
    assert from_draft(torch.log10, "webgpu") is None
