"""Code that asks whether it is being exported."""

import pytest
import torch
from torch import nn, randn, tensor

from tests.frontend.runs import AUTO, assert_runs, conditions
from tests.harness import export

sdpa = nn.functional.scaled_dot_product_attention
FULL, PADDED = torch.ones(2, 3, dtype=torch.int64), tensor([[1, 1, 1], [1, 0, 0]])


def is_traced(x):
    return torch.compiler.is_exporting() or torch.compiler.is_compiling() or isinstance(x, torch._subclasses.FakeTensor)


class Attend(nn.Module):
    """Its mask is causal. `is_causal` says what it does in place of a mask that pads nothing."""

    def __init__(self, is_causal, as_float=False):
        super().__init__()
        self.project, self.is_causal, self.as_float, self.seen = nn.Linear(4, 4), is_causal, as_float, set()

    def forward(self, x, padding):
        self.seen.update(type(x).__name__ for x in (x, padding))
        x = self.project(x)[:, None]
        if not is_traced(padding) and padding.all():
            return sdpa(x, x, x, is_causal=self.is_causal)
        places = torch.arange(x.shape[2])
        mask = (places[:, None] >= places) & padding[:, None, None].bool()
        return sdpa(x, x, x, torch.where(mask, 0.0, torch.tensor(-1e9)) if self.as_float else mask)


@pytest.mark.parametrize(("example", "as_float"), [(FULL, False), (PADDED, False), (PADDED, True)])
@pytest.mark.parametrize("is_causal", [True, False])
def test_a_shortcut_for_a_full_mask_is_kept_only_if_it_changes_attention(example, as_float, is_causal):
    net = Attend(is_causal, as_float).eval()
    model = export(net, (randn(2, 3, 4), example), ({1: AUTO},) * 2)
    assert "Tensor" not in net.seen  # It never ran on values.
    assert "isinstance" not in globals()
    assert_runs(model, net, (randn(2, 3, 4), PADDED), (randn(2, 7, 4), FULL.new_ones(2, 7)), tol=3e-6)
    assert bool(conditions(model, "faithful_ops.branches")) != is_causal


def test_a_loop_on_what_the_weights_give_does_not_hang_the_comparison():
    def count_up(x, padding):
        total = torch.zeros(2)
        while not torch.compiler.is_exporting() and total[0] < 1:
            total[:1] += layer.project.weight.abs().sum()
        return layer(x, padding)

    net = nn.Sequential(layer := Attend(is_causal=True)).eval()
    net.forward = count_up
    assert_runs(export(net, (randn(2, 3, 4), PADDED)), net, (randn(2, 3, 4), FULL), tol=3e-6)


def test_another_route_for_the_export_is_the_author_s_choice():
    def scores(x):
        x = sdpa(x, x, x)
        return x.softmax(1) if torch.compiler.is_exporting() else x

    model = export(scores, (randn(1, 2, 3, 4),))
    assert_runs(model, lambda x: sdpa(x, x, x).softmax(1), (randn(1, 2, 3, 4),), tol=3e-6)


def test_the_question_inside_cond():
    # As in a process's first export.
    torch._dynamo.trace_rules.get_torch_obj_rule_map.cache_clear()

    def choose(x):
        return torch.cond(x.sum() > 0, lambda x: abs(x) if torch.compiler.is_exporting() else x.abs(), torch.sin, (x,))

    assert_runs(export(choose, (randn(3),)), choose, (tensor([3.0, -1, 0]),), (-torch.ones(3),), tol=3e-6)
