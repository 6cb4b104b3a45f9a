"""At any size that a file accepts, it gives eager's results. At any other, the run fails and says why."""

import inspect
import itertools
import math
import re
from pathlib import Path

import onnx
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import faithful_ops
from faithful_ops.onnx.guards import guards_of
from tests.frontend.runs import AUTO, assert_right_or_stops, assert_runs, assert_stops, conditions
from tests.harness import REFERENCE, Call, assert_matches, export, op_types, runners
from tests.versions import OLD_TORCH


def count_up(x):
    i = 0
    while i < x.shape[0]:
        i += 1
    return x * i


def checked(x):
    torch._check(x.shape[0] >= 3)
    return x[:3].sum(0) / x[:3].shape[0]


# What no If can hold, such as results of another rank or type. The function, its condition with n for the length,
# lengths that run (the example's first), and lengths that stop.
GUARDED = [
    (lambda x: x * 2 if x.shape[0] > 4 else x.sum(), "n > 4", (6, 5, 40), (4, 1)),
    (lambda x: x.long() if x.shape[0] % 2 else x * 1, "n % 2 == 0", (6, 2, 0), (7,)),
    (lambda x: x * (1, 2, 3, 4)[x.shape[0] // 4], "n // 4 == 2", (9, 11), (7, 12)),
    (lambda x: x.split(2), "(n + 1) // 2 == 3", (5, 6), (4, 7)),
    (lambda x: x.chunk(2), "n == 0 or (n + 1) // 2 < n", (6, 3, 2, 0), (1,)),
    (lambda x: x.sum() if x.numel() else None, "3 * n != 0", (5, 1), (0,)),
    (lambda x: x.squeeze(0) * 2, "n != 1", (4, 2), (1,)),
    (lambda x: x.new_ones(()) * x[1:].shape[0] + x.sum(), "n >= 1", (4, 1), (0,)),
    (checked, "n >= 3", (5, 3), (2,)),
]
FIXED = [lambda x: x.unbind(), lambda x: sum(row for row in x), lambda x: x / math.factorial(x.shape[0]), count_up]


@pytest.fixture(scope="module")
def branches():
    """One file for all, with an input for each. The values are positive, so that no sum cancels."""
    torch.manual_seed(0)
    functions = [row[0] for row in GUARDED] + FIXED
    example = [torch.rand(row[2][0], 3) for row in GUARDED] + [torch.rand(4, 3) for _ in FIXED]

    def together(*inputs):
        return [fn(x) for fn, x in zip(functions, inputs, strict=True)]

    model = export(together, example, tuple({0: AUTO} for _ in example))
    onnx.checker.check_model(model, full_check=True)
    return model, together, lambda index, n: [torch.rand(n, 3) if i == index else x for i, x in enumerate(example)]


@pytest.mark.parametrize("index", range(len(GUARDED)), ids=[row[1] for row in GUARDED])
def test_a_condition_is_guarded(branches, index):
    (model, together, resized), (fn, condition, running, stopping) = branches, GUARDED[index]
    axis = f"{model.graph.input[index].name}.shape[0]"
    if OLD_TORCH and condition == "(n + 1) // 2 == 3":  # It fixes this size, and the file declares so.
        assert model.graph.input[index].type.tensor_type.shape.dim[0].dim_value == 5
        return
    condition = re.sub(r"\bn\b", axis, condition)
    (guard,) = (guard for guard in guards_of(ir.from_proto(model)) if guard.axes == (axis,))
    assert guard.condition == condition
    lines, first = inspect.getsourcelines(fn)
    assert guard.line in [f"test_guards.py:{first + k}" for k in range(len(lines))]
    assert_runs(model, together, *(resized(index, n) for n in running))
    for n in stopping:
        assert_stops(model, resized(index, n), f"This file needs {condition} (test_guards.py:")


@pytest.mark.parametrize("index", range(len(GUARDED), len(GUARDED) + len(FIXED)))
def test_a_fixed_size_is_static_in_the_file(branches, index):
    model, _, resized = branches
    assert f"{model.graph.input[index].name}.shape[0] == 4" in conditions(model)
    assert_stops(model, resized(index, 5), "index: 0 Got: 5 Expected: 4")


def test_a_guard_is_standard_onnx(branches):
    model, _, resized = branches
    (run,) = runners(model, REFERENCE)
    assert len(run(resized(0, 9))) == len(model.graph.output)
    with pytest.raises(ValueError, match="reshape"):
        run(resized(0, 3))


class Ordinary(nn.Module):
    """torch assumes much about the sizes here, and the code treats 1 apart only to save work."""

    def __init__(self):
        super().__init__()
        self.conv, self.attention = nn.Conv2d(2, 4, 3, padding=1), nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x, gain):
        y = F.max_pool2d(self.conv(x * gain), 2, ceil_mode=True).flatten(2).mT
        if y.shape[0] > 1:
            y = y - 0 * y.cumsum(0)
        pieces = [piece.tanh() for piece in self.attention(y, y, y)[0].chunk(3)]
        return torch.cat(pieces).reshape(x.shape[0], -1)


def test_a_run_that_was_right_stays_right():
    net, example = Ordinary().eval(), (randn(4, 2, 6, 6), randn(4, 1, 1, 1))
    free = ({0: AUTO, 2: torch.export.Dim("height", max=8)}, {0: AUTO})
    model = export(net, example, free)
    others = [(1, 1, 1), (1, 1, 21), (7, 1, 9), (2, 2, 2)]
    assert_runs(model, net, example, *((randn(n, 2, h, 6), randn(m, 1, 1, 1)) for n, m, h in others), tol=1e-5)


def test_a_model_with_no_condition_gets_no_node():
    net = nn.Sequential(nn.Conv2d(2, 3, 3, stride=2), nn.GroupNorm(1, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
    example, free = (randn(3, 2, 9, 9),), ({0: AUTO, 2: AUTO, 3: AUTO},)
    ours, without = (export(net, example, free, skip=skip) for skip in (None, "guards"))
    assert [node.op_type for node in ours.graph.node] == [node.op_type for node in without.graph.node]
    assert "faithful_ops.guards" not in {entry.key for entry in ours.metadata_props}


def test_a_declared_range_hides_no_branch():
    def fn(x):
        return x * 2 if x.shape[0] < 20 else x + 1

    model = export(fn, (randn(5),), ({0: torch.export.Dim("n", max=10)},))
    assert_runs(model, fn, (randn(19),), (randn(20),))


def test_a_declared_range_hides_no_slice():
    def fn(x, y):
        return x[:20].exp(), y[:20].sum() / y[:20].shape[0]

    free = tuple({0: torch.export.Dim(name, max=10)} for name in "mn")
    model = export(fn, (randn(5), randn(6)), free)
    assert_runs(model, fn, (randn(30), torch.rand(19)))
    assert_stops(model, (randn(5), randn(30)), "This file needs args_1.shape[0] <")


@pytest.mark.parametrize(
    "fn", [lambda x: x[:, :512].mean(1), lambda x: x[:, :9000] * 2, lambda x: x * min(x.shape[1], 600)]
)
def test_a_declared_range_is_checked_where_tracing_relied_on_it(fn):
    model = export(fn, (randn(2, 10),), ({1: torch.export.Dim("n", max=512)},))
    assert_runs(model, fn, (torch.rand(2, 512),))
    assert_right_or_stops(model, fn, (torch.rand(2, 700),), (torch.rand(2, 9001),))


def test_a_declared_range_that_nothing_relied_on_is_not_checked():
    model = export(torch.exp, (randn(10),), ({0: torch.export.Dim("n", min=4, max=512)},))
    assert conditions(model) == []
    assert_runs(model, torch.exp, (randn(1),), (randn(600),))


def test_sizes_that_met_in_a_broadcast():
    def fn(a, b, c, d, e, f):
        return (
            (total := a + b).sum(0) / total.shape[0],
            (c + d).exp() / d.shape[0],
            e * len(f.shape) + f * f.shape[0] + e.shape[0],
        )

    model = export(fn, [randn(4, 3) for _ in range(6)], ({0: AUTO},) * 6)
    assert_runs(model, fn, *([randn(n, 3) for n in (*sizes * 2, 2, 2)] for sizes in ((1, 5), (5, 1), (0, 1))))
    # The last result reads both sizes, and the graph has only one.
    assert_stops(model, [randn(n, 3) for n in (2, 2, 2, 2, 1, 5)], "args_4.shape[0] == args_5.shape[0] or")


def test_a_wrong_size_in_a_reshape_does_not_hide_a_wrong_result():
    """torch would refuse the size that the graph reads, but the optimiser has written -1 for it."""

    def cut(a, b):
        return (a.unflatten(0, (1, -1)) + b)[0, : b.shape[0]]

    def fn(a, b, c, d):
        return cut(a, b), cut(d, c)

    model = export(fn, [randn(4, 3) for _ in range(4)], ({0: AUTO},) * 4)
    for sizes, run in itertools.product([(5, 1, 2, 2), (1, 5, 2, 2), (2, 2, 5, 1), (2, 2, 1, 5)], runners(model)):
        args = [randn(n, 3) for n in sizes]
        try:
            got = run(args)
        except Exception as error:
            assert "Reshape" in str(error)
        else:
            assert_matches(got, fn(*args))


@pytest.mark.parametrize("is_alone", [False, True])
def test_a_node_that_only_torch_refuses_does_not_hide_a_confused_size(is_alone):
    """The graph gives the norm the other input's size, which the file does not read. Or another result fails."""

    def fn(a, b):
        y = (b + a.numel()).add_(a)
        ramp = torch.linspace(1, 2, y.shape[0]) * y[0]
        return F.layer_norm(y, y.shape) * ramp if is_alone else (ramp, y.outer(y).view(*y.shape, *y.shape, 1))

    model = export(fn, (randn(5), randn(5)), ({0: AUTO},) * 2)
    assert_runs(model, fn, (randn(3), randn(3)))
    assert_stops(model, (randn(1), randn(5)), "This file needs")


def test_a_broadcast_that_would_change_a_type():
    def fn(a, b):
        return torch.einsum("ij,ij->i", a, b)

    def ones(*lengths):
        return [torch.ones(4, n, dtype=torch.int32) for n in lengths]

    model = export(fn, ones(3, 3), ({1: AUTO},) * 2)
    assert_runs(model, fn, ones(5, 5), ones(1, 1))
    assert fn(*ones(3, 1)).dtype == torch.int64
    assert_stops(model, ones(3, 1), "args_0.shape[1] == args_1.shape[1] or")


def test_a_slice_of_no_rows_has_none():
    def fn(x):
        return x[:1].mean(0), x[-1:].exp() + x[:1]

    model = export(fn, (randn(4, 3),), ({0: AUTO},))
    assert conditions(model) == []
    assert_runs(model, fn, (randn(0, 3),), (randn(2, 3),))


def test_axes_of_one_name_keep_it():
    model = export(torch.add, (randn(4), randn(4)), ({0: "batch"}, {0: "batch"}))
    assert model.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "batch"


@pytest.mark.parametrize("way", ["later-optimize", "traced-before", "traced-strictly", "no-input-is-read"])
def test_other_ways_to_export(way):
    def fn(x):
        y = torch.ones(()) if way == "no-input-is-read" else x.view(-1)
        return y * 2 if x.shape[0] > 4 else y.long()

    model, options = Call(fn), {"args": (randn(6, 2),), "dynamic_shapes": (({0: AUTO},),)}
    if way.startswith("traced"):
        model, options = torch.export.export(model, **options, strict=way == "traced-strictly"), {}
    program = faithful_ops.export(model, input_names=["signal"], optimize=False, verbose=False, **options)
    program.optimize()
    onnx.checker.check_model(program.model_proto, full_check=True)
    assert_runs(program.model_proto, fn, (randn(9, 2),))
    assert_stops(program.model_proto, (randn(3, 2),), "This file needs signal.shape[0] > 4")


def test_the_recipe_for_loops():
    page = (Path(__file__).parents[3] / "docs" / "sizes.md").read_text(encoding="utf-8")
    scope = {"__name__": "recipe"}
    exec(re.search(r"```python\n([^`]*def scanned.*?)```", page, re.DOTALL)[1], scope)
    calls = [(torch.rand(steps, batch, 4), randn(steps, batch, 4)) for steps, batch in ((7, 3), (40, 2), (1, 1))]
    model = export(scope["scanned"], calls[0], ({0: AUTO, 1: AUTO},) * 2)
    assert op_types(model) & {"Scan", "Loop"}
    assert_runs(model, scope["looped"], *calls)


def test_a_convolution_stops_if_the_data_leaves_it_no_channels():
    def of_positive_rows(x):
        rows = x[x[:, 0] > 0]
        return F.conv1d(rows, rows.new_ones(2, rows.shape[0], 2))

    model = export(of_positive_rows, (torch.rand(4, 5),))
    assert_runs(model, of_positive_rows, (torch.rand(4, 5) * torch.tensor([[1], [-1], [1], [-1]]),))
    assert_stops(model, (-torch.rand(4, 5),), "there is no channel")


def test_a_squeeze_stops_if_the_data_would_change_the_rank():
    model = export(lambda x: x[x > 0].squeeze(0), (torch.ones(4),))
    assert_stops(model, (torch.tensor([0.0, 2, 0, 0]),), "depends on data must not be 1")


def test_a_mask_that_is_all_true_in_the_example_does_not_hide_a_confused_size():
    def mirrored(x, gate):
        y = torch.where(gate.bool(), 1, x)
        return y.index_select(0, torch.arange(y.shape[0] - 1, -1, -1)) * y

    model = export(mirrored, (randn(5, 3), randn(5, 3)), ({0: AUTO}, {0: AUTO}))
    assert_runs(model, mirrored, (randn(1, 3), randn(5, 3).relu()), (randn(5, 3), randn(1, 3).relu()))


@pytest.mark.filterwarnings("ignore:Using torch.cross")
def test_cross_stops_where_eager_would_take_the_batch_for_the_vectors():
    model = export(torch.cross, (randn(5, 3), randn(5, 3)), ({0: AUTO}, {0: AUTO}))
    assert_runs(model, torch.cross, (randn(4, 3), randn(4, 3)))
    assert_stops(model, (randn(3, 3), randn(3, 3)), "shape[0] != 3")


def test_tensordot_takes_axes_of_one_like_any_other():
    def product(a, b):
        return torch.tensordot(a, b, ([0, 1], [2, 0]))

    model = export(product, (randn(2, 2, 1), randn(2, 1, 2)), (dict.fromkeys(range(3), AUTO),) * 2)
    shapes = [(2, 2, 2), (2, 2, 2)], [(6, 4, 3), (4, 5, 6)], [(3, 1, 1), (1, 2, 3)]
    assert_runs(model, product, *([torch.rand(shape) for shape in pair] for pair in shapes))
    assert_stops(model, (randn(1, 4, 3), randn(1, 5, 4)), "This file needs")


def test_segments_are_never_computed_on_another_batch_than_their_data():
    """Eager would read out of bounds, and end the process."""

    def means(x, lengths):
        return torch.segment_reduce(x, "mean", lengths=lengths, axis=1)

    def batch(n):
        return torch.rand(n, 5), torch.tensor([[2, 3]]).repeat(n, 1)

    assert_runs(export(means, batch(5), ({0: AUTO}, {0: AUTO})), means, batch(3), batch(1))
