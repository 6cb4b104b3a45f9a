"""A Python loop over a free size becomes a Scan if its passes are alike. Any other keeps the example's count."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from tests.frontend.runs import AUTO, assert_runs, assert_stops
from tests.frontend.test_everyday_code import With, holds
from tests.harness import export, op_types
from tests.versions import OLD_TORCH

pytestmark = pytest.mark.skipif(OLD_TORCH, reason="torch 2.7 and 2.8 cannot trace `scan`")


def test_a_recurrence_with_a_list_and_a_tensor_of_results():
    def call(cell, x):
        state, total, written = x.new_zeros(x.shape[0], 4), x[:, 0].exp(), torch.zeros_like(x)
        states, pieces = [], []
        for t in range(x.shape[1]):
            state = cell(x[:, t]).tanh() + 0.5 * state
            total = total * x[..., t, :1].sigmoid()
            written[:, t, 1:] = total[:, 1:]
            states.append(state)
            pieces.append(total.reshape(x.shape[0], 1, 3))
        return torch.stack(states, dim=-1), torch.cat(pieces, 1), written, state

    model = holds(With(nn.Linear(3, 4), call), [(2, 5, 3)], [(3, 40, 3)], [(1, 1, 3)])
    assert "Scan" in op_types(model)


def test_a_loop_over_padded_chunks():
    def call(x):
        chunks = F.pad(x, (0, -x.shape[0] % 4)).view(-1, 4)
        state, results = x.new_zeros(()), torch.zeros_like(chunks)
        for i in range(chunks.shape[0]):
            results[i] = chunks[i].cumsum(0) + state
            state = state + chunks[i].sum()
        return results.flatten()[: x.shape[0]]

    holds(call, [torch.rand(3)], [torch.rand(30)])


def counts(x):
    total, count = x[0], 0
    for t in range(x.shape[0]):
        count += 1  # noqa: SIM113
        total = total + x[t] if count < 3 else total - x[t]
    return total


def delays(x):
    last = older = oldest = torch.zeros_like(x[0])
    for t in range(x.shape[0]):
        last, older, oldest = x[t] + oldest, last, older
    return last


def measures_its_list(x):
    rows = []
    for t in range(x.shape[0]):
        rows.append(x[t] * 2)
    return torch.stack(rows) / len(rows)


def asks_its_index(x):
    total = x[0]
    for t in range(x.shape[0]):
        total = total * 2 if t == 2 else total + x[t]
    return total


def reads_what_it_writes(x):
    y = x.clone()
    for t in range(x.shape[0]):
        y[t] = y.sum(0)
    return y


def adds_in_place(x):
    total = x[0].clone()
    for t in range(x.shape[0]):
        total += x[t]
    return total


def stops_early(x):
    total = x[0]
    for t in range(x.shape[0]):
        total = total + x[t]
        break
    return total


@pytest.mark.parametrize(
    "fn", [counts, delays, measures_its_list, asks_its_index, reads_what_it_writes, adds_in_place, stops_early]
)
def test_a_loop_whose_passes_differ_is_unrolled(fn):
    model = export(fn, (randn(4, 2),), ({0: AUTO},))
    assert_runs(model, fn, [randn(4, 2)])
    assert_stops(model, [randn(6, 2)], "Got: 6 Expected: 4")


def test_two_loops_on_one_side_of_a_branch():
    def layer(x):
        if x.shape[0] == 1:
            return x * 3
        state, results = torch.zeros(x[0].shape), torch.zeros_like(x)
        for t in range(x.shape[0]):
            state = state * 0.5 + x[t]
            results[t] = state
        return results

    holds(lambda x: layer(layer(x).tanh()), [(4, 2)], [(9, 3)], [(1, 2)])
