"""A Python branch exports with both sides, or the run fails on the side that the file lacks."""

import itertools
import sys
from pathlib import Path

import hypothesis.strategies as st
import onnx
import pytest
import sympy
import torch
import torch.nn.functional as F
from hypothesis import given
from torch import nn, ones, rand, randn, tensor

import faithful_ops
from faithful_ops.frontend.paths import exploring
from faithful_ops.frontend.paths.path import implied
from faithful_ops.onnx.guards import BRANCHES
from tests.frontend.runs import AUTO, assert_right_or_stops, assert_runs, assert_stops, conditions
from tests.harness import REFERENCE, assert_matches, export, nodes, runners

ROWS = ({0: AUTO},)


def count(graph, op_type):
    return sum(node.op_type == op_type for node in nodes(graph))


def rows(*counts):
    return [(rand(n, 4) + 0.5,) for n in counts]


def windows(x):
    short = -x.shape[0] % 4
    y = F.pad(x, (0, 0, 0, short)) if short else x
    y = y.view(-1, 4, 4).softmax(1).flatten(0, 1)
    return y[: x.shape[0]] if short else y


def clamped(x):
    y = x * 1e38
    if y.isinf().any():
        y = y.clamp(-1e4, 1e4)
    return y


def interacting(x):
    """The second branch reads a Python value that the first has set."""
    scale = 2 if x.sum() > 0 else 3
    return x * scale if x.shape[0] > 2 else x + scale


def written(x):
    y = x.clone()
    if x.mean() > 0:
        y[0] = 7
    return y.mul_(2)


def ladder(x):
    for k, bound in enumerate((2, 4, 8)):
        if x.shape[0] < bound:
            return x + k
    return -x


def masked(x):
    chosen = x[x > 0]
    return chosen.max() if chosen.numel() > 0 else x.new_zeros(())


def longest(x, lengths):
    return torch.arange(max(x.shape[0], lengths.max())) < lengths[:, None]


def filtered(x):
    return (
        torch.fft.irfft(torch.fft.rfft(x).abs().square(), 4) if x.sum() > 0 else torch.linalg.inv(x[:2, :2]).sum() + x
    )


SIGNS = [(rand(3, 4) + 0.5,), (-rand(2, 4) - torch.eye(4)[:2],), (rand(1, 4),), (-rand(5, 4) - torch.eye(5)[:, :4],)]
BOTH_SIDES = {
    "above one": (lambda x: x - x.mean(0) if x.shape[0] > 1 else x, rows(3, 1, 2)),
    "from one": (lambda x: x.relu() - 1 if x.shape[0] > 1 else x, rows(2, 1, 3)),
    "empty": (lambda x: x.amax(0) if x.shape[0] else x.new_ones(4), rows(3, 0, 1)),
    "padding that the example needs": (windows, rows(6, 8, 1, 4)),
    "padding that it does not": (windows, rows(8, 6, 1)),
    "ladder": (ladder, rows(5, 1, 3, 9)),
    "chunks": (lambda x: torch.cat([piece.cumsum(0) for piece in x.chunk(3)]), rows(6, 4, 2, 1, 7)),
    "infinity": (clamped, [(rand(3, 4),), (rand(2, 4) + 4,)]),
    "interacting": (interacting, SIGNS),
    "equal": (lambda x: x + 1 if torch.equal(x, x.abs()) else x, SIGNS),
    "close": (lambda x: x + 1 if x.allclose(x.abs(), atol=0.1) else x, SIGNS),
    "contains": (lambda x: x + 1 if -1 in x.floor() else x, SIGNS),
    "same op twice": (lambda x: x[x > 0].sum() if (x > 0).any() else x.sum(), SIGNS),
    "write in place": (written, SIGNS),
    "size from data": (masked, SIGNS),
    "item": (lambda x: x * 2 if x.sum().item() > 0 else x[:1], SIGNS),
    "float that float32 rounds": (
        lambda x: -x if x[0, 0].item() > 0.1 else x,
        [(ones(2, 4) * s,) for s in (1, 0.1, 0)],
    ),
    "kernels with control flow": (filtered, SIGNS),
    "complex": (lambda x: torch.view_as_real(torch.polar(x, x) if x.sum() > 0 else torch.complex(x, -x)), SIGNS),
    "half": (lambda x: x.half() * 0.1 if x.sum() > 0 else x.half() / 3, SIGNS),
    "literals": (lambda x: x * tensor([1.0, 2, 3, 4]) if x.sum() > 0 else x * tensor([4.0, 3, 2, 1]), SIGNS),
    "without grad": (torch.no_grad()(interacting), SIGNS),
    "longest": (longest, [(rand(3, 4), tensor([1, 2])), (rand(2, 4), tensor([5, 1]))]),
}


@pytest.mark.parametrize("name", BOTH_SIDES)
def test_both_sides_run(name):
    fn, calls = BOTH_SIDES[name]
    model = export(fn, calls[0], (*ROWS, None)[: len(calls[0])])
    onnx.checker.check_model(model, full_check=True)
    assert conditions(model, BRANCHES)
    assert_runs(model, fn, *calls, tol=2e-6)
    assert_matches(runners(model, REFERENCE)[0](list(calls[1])), fn(*calls[1]), 2e-6)


@pytest.mark.parametrize("options", [{"optimize": False}, {"target": "cuda"}, {"opset": 23}])
def test_other_options(options):
    model = export(interacting, SIGNS[0], ROWS, **options)
    onnx.checker.check_model(model, full_check=True)
    assert_runs(model, interacting, *SIGNS)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.left, self.right, self.last = (nn.Linear(4, 4) for _ in range(4))

    def forward(self, x):
        h = self.trunk(x)
        return self.last(self.left(h) if x.mean() > 0 else self.right(self.trunk(h)))


def test_an_if_holds_just_what_differs_and_the_weights_are_shared():
    model = export(net := Heads(), SIGNS[0], ROWS)
    (choice,) = (node for node in model.graph.node if node.op_type == "If")
    assert sorted(count(side.g, "Gemm") for side in choice.attribute) == [1, 2]
    assert count(model.graph, "Gemm") == 5
    assert len([x for x in model.graph.initializer if x.name.startswith("fn.")]) == 8
    assert_runs(model, net, *SIGNS)


def test_layers_that_ask_one_question_make_two_paths():
    def deep(x, gate):
        for _ in range(32):
            x = x.tanh() + 1
            x = x.flip(0) if x.shape[0] > 1 else x * 2
            x = x.sin() if gate.any() else x
        return x

    model = export(deep, (rand(3, 4), tensor([True])), (*ROWS, None))
    assert (conditions(model), count(model.graph, "Tanh")) == ([], 32)
    assert_runs(model, deep, *((rand(n, 4), tensor([on])) for n in (1, 3) for on in (True, False)), tol=1e-5)


def test_idle_experts_are_skipped():
    matrices = randn(4, 4, 4)

    def experts(x):
        out, chosen = torch.zeros_like(x), x.argmax(1)
        for k, matrix in enumerate(matrices):
            (tokens,) = torch.where(chosen == k)
            if tokens.numel() > 0:
                out.index_add_(0, tokens, x[tokens] @ matrix)
        return out

    model = export(experts, (rand(9, 4),), ROWS)
    assert (conditions(model), count(model.graph, "MatMul")) == ([], 4)
    assert_runs(model, experts, *rows(1, 2, 3, 30))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=x.shape[0] > 1 and x.ndim == 3),
        lambda x: x.contiguous().exp() if x.shape[0] > 1 else x.exp(),
        lambda x: x.exp() if x.sum() > 0 else x.exp(),  # noqa: RUF034
    ],
)
def test_paths_with_one_graph_cost_nothing(fn):
    model = export(fn, rows(3)[0], ROWS)
    assert (conditions(model), conditions(model, BRANCHES)) == ([], [])
    assert not count(model.graph, "If") + count(model.graph, "Greater")
    assert_runs(model, fn, *rows(1, 5))


def test_a_side_that_is_the_other_at_zero_needs_no_graph():
    def offset(x):
        return torch.arange(2) + (x.shape[0] if x.shape[0] else 0)

    model = export(offset, rows(3)[0], ROWS)
    assert (conditions(model), conditions(model, BRANCHES)) == ([], [])
    assert_runs(model, offset, *rows(0, 2))


@pytest.mark.parametrize("ready", [0, 1])
def test_a_flag_in_a_buffer_folds(ready):
    class Flagged(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("ready", tensor(ready))

        def forward(self, x):
            return x.exp() if self.ready.item() == 1 else x.sin() if not self.ready else x.cos()

    model = export(net := Flagged(), rows(3)[0])
    assert [node.op_type for node in model.graph.node] == ["Exp" if ready else "Sin"]
    assert_runs(model, net, *rows(3))


def raising(x):
    if x.shape[0] > 7:
        raise ValueError("too many rows")
    assert x.shape[0] != 2, "not two"
    if (x < 0).any():
        raise ValueError("negative")
    if x.max() > 100 and x.shape[0] == 1:
        sys.exit("enough")
    return x.sqrt()


def test_a_side_that_raises_is_a_check_with_its_message():
    model = export(raising, rows(3)[0], ROWS)
    assert_runs(model, raising, *rows(1, 7), (ones(3, 4) * 200,))
    assert_stops(model, rows(8)[0], "ValueError: too many rows")
    assert_stops(model, rows(2)[0], "AssertionError: not two")
    assert_stops(model, (-rand(3, 4),), "ValueError: negative")
    assert_stops(model, (ones(1, 4) * 200,), "enough")
    assert str(Path(__file__).parent) not in str(model.metadata_props)


def at_least_three(x):
    chosen = x[x > 0]
    torch._check(chosen.shape[0] > 2)
    return chosen.sum()


def asserting(x):
    torch._assert_async((x > -1).all(), "too small")
    return x.abs()


@pytest.mark.parametrize(("fn", "message"), [(at_least_three, "where data decides"), (asserting, "too small")])
def test_checks_on_data_reach_the_file(fn, message):
    model = export(fn, rows(3)[0])
    assert_runs(model, fn, *rows(3))
    assert_stops(model, (-2 * ones(3, 4),), message)


def test_a_size_from_data_brings_no_check_by_itself():
    model = export(lambda x: (x[x > 0] * 2, x.nonzero(), x.unique()), rows(3)[0])
    assert "This file needs" not in str([node.name for node in model.graph.node])


def halved(x):
    while x.max() > 1:
        x = x / 2
    return x


def repeated(x):
    for _ in range(int(x[0, 0])):
        x = x * 2
    return x


@pytest.mark.parametrize("fn", [halved, repeated])
def test_a_loop_on_data_keeps_the_examples_count(fn):
    model = export(fn, (ones(2, 4) * 3.1,))
    assert_runs(model, fn, (ones(2, 4) * 3.9,))
    for other in (1.5, 9):
        assert_stops(model, (ones(2, 4) * other,), f"(test_branches.py:{fn.__code__.co_firstlineno + 1})")


def test_a_loop_that_ends_by_break_gives_a_file_that_loads():
    def fn(x):
        while True:
            x = x / 2
            if x.max() < 1:
                return x

    model = export(fn, (ones(4) * 5,))
    assert_runs(model, fn, (ones(4) * 5,), (ones(4),))
    assert_right_or_stops(model, fn, (ones(4) * 100,), (ones(4) * 1e30,))


@pytest.mark.parametrize("use", ["none", "value", "shape", "write"])
def test_a_side_whose_results_are_unused_needs_no_graph(use):
    def fn(x):
        y = first = x * 2
        if x.shape[0] > 4:
            first = y[:4]
            first = first.zero_() if use == "write" else first
        return {"value": lambda: first, "shape": lambda: y * first.shape[0]}.get(use, lambda: y)() + 1

    model = export(fn, rows(3)[0], ROWS)
    assert_runs(model, fn, *rows(2, 4, 7))
    assert bool(conditions(model, "faithful_ops.branches")) == (use != "none")


def test_past_the_limit_a_run_is_right_or_fails(monkeypatch):
    def counting(x):
        return x * sum(2**k for k in range(4) if x[k] > 0)

    monkeypatch.setattr(exploring, "MOST_GRAPHS", 5)
    model = export(counting, (example := tensor([1.0, -1, 1, -1]),))
    assert_runs(model, counting, (example,), *((example * (1 - 2 * row),) for row in torch.eye(4)))
    assert_right_or_stops(model, counting, *((tensor(signs),) for signs in itertools.product((-1.0, 1.0), repeat=4)))
    assert_stops(model, (-example,), "test_branches.py")


def test_past_the_limit_the_sizes_nearest_to_the_example_are_kept(monkeypatch):
    def stages(x):
        return x * sum(1.0 for least in (3, 6, 12, 24, 48) if x.shape[0] > least)

    monkeypatch.setattr(exploring, "MOST_GRAPHS", 3)
    model = export(stages, rows(20)[0], ROWS)
    assert_runs(model, stages, *rows(7, 12, 25, 48))
    assert_stops(model, rows(5)[0], "test_branches.py")


@pytest.mark.parametrize(
    "other",
    [lambda x: tensor(x.numpy()), lambda x: (x > 0).abs().float(), lambda x: torch.linalg.eigvals(x.mT @ x).real[None]],
)
def test_a_side_that_cannot_be_exported_fails_only_the_runs_that_take_it(other):
    def fn(x):
        return x * 2 if x.shape[0] > 1 else other(x)

    model = export(fn, rows(3)[0], ROWS)
    assert_runs(model, fn, *rows(2))
    assert_stops(model, rows(1)[0], "This file needs")


def test_no_answer_makes_the_export_endless():
    def doubled(x):
        if x.shape[0] == 0:
            x = x + 1
        while x.shape[0] < 2:
            x = torch.cat([x, x])
        return x

    model = export(doubled, rows(3)[0], ROWS)
    assert_runs(model, doubled, *rows(2, 5))
    assert_stops(model, rows(1)[0], "This file needs")


def test_the_model_sees_no_real_tensor_and_is_left_as_it_was():
    seen = []

    class Touchy(nn.Embedding):
        def forward(self, ids, gain):
            seen.append(type(ids))
            self.cache.setdefault("place", torch.arange(4))
            self.calls += 1
            y = super().forward(ids) * gain + self.cache["place"]
            return y - y.mean(0) if ids.shape[0] > 1 and y.sum() > 0 else y

    net = Touchy(5, 4, max_norm=0.5).eval()
    net.cache, net.calls = {}, 0
    weight, before, random = net.weight.detach().clone(), dict(vars(net)), torch.get_rng_state()
    faithful_ops.export(net, (tensor([0, 1, 2]), ones(3, 4)), dynamic_shapes=ROWS * 2, verbose=False)
    assert torch.Tensor not in seen
    assert torch.equal(net.weight, weight) and torch.equal(torch.get_rng_state(), random)
    assert (net.cache, net.calls, vars(net).keys()) == ({}, 0, before.keys())


RELATIONS = st.tuples(
    st.sampled_from([sympy.Eq, sympy.Ne, sympy.Lt, sympy.Ge]), st.sampled_from([-3, -1, 1, 2]), st.integers(-9, 9)
)


@given(st.lists(RELATIONS, min_size=1, max_size=4), st.integers(0, 12))
def test_an_implied_answer_is_the_only_one(relations, size):
    n = sympy.Symbol("s0", integer=True, nonnegative=True)
    asked, *known = (kind(factor * n, bound, evaluate=False) for kind, factor, bound in relations)
    facts = {formula: bool(formula.subs(n, size)) for formula in known}
    sizes = (k for k in range(30) if all(bool(formula.subs(n, k)) == facts[formula] for formula in facts))
    answers = {bool(asked.subs(n, k)) for k in sizes}
    assert implied(asked, facts) == (answers.pop() if len(answers) == 1 else None)


def test_a_confused_size_is_seen_on_each_path_that_shares_a_graph():
    def fn(x, a, b):
        y = torch.where(b > 0, b, a)
        return y.sum(0) if x.min() < 0 and y.shape[0] > 2 else y.amax(0)

    model = export(fn, (rand(3), rand(6), rand(6)), (None, *ROWS, *ROWS))
    assert_right_or_stops(model, fn, *((-rand(3), rand(m), rand(n)) for m, n in ((6, 1), (1, 6), (2, 2))))


def test_an_op_that_gives_a_weight_back_as_it_is():
    class Scalar(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("gain", tensor(2.0))

        def forward(self, x):
            return x * self.gain.transpose(0, 0) if x.sum() > 0 else x

    assert_runs(export(net := Scalar(), SIGNS[0], ROWS), net, *SIGNS)
