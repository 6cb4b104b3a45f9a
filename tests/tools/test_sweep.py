"""A quick part of the OpInfo sweep, and checks of the sweep itself."""

import os
import random

import pytest
import torch

from tests.versions import OLD_RUNTIME
from tools.sweep import MATCH, REFUSED, WRONG, faults, results, sweep
from tools.sweep.exports import run_samples
from tools.sweep.report import PAGE, page
from tools.sweep.samples import Key, Sample, entries, samples_of
from tools.sweep.verdicts import eager, judge

SLICE = 48
"""How many entries of each dtype the seeded slice takes, one sample from each."""
# Entries that the stock exporter gets silently wrong.
WRONG_IN_STOCK = [
    "_upsample_bilinear2d_aa", "argwhere", "masked.argmax", "native_batch_norm", "nn.functional.avg_pool[23]d",
    "nn.functional.binary_cross_entropy_with_logits", "nn.functional.logsigmoid", "scatter_reduce.mean",
    "special.erfcx", "special.log_ndtr", "var.unbiased",
]  # fmt: skip


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_entries_that_stock_gets_wrong(dtype):
    # ONNX Runtime has no float64 AveragePool.
    assert not faults(
        WRONG_IN_STOCK, dtype, limit=8 if dtype == torch.float32 else 2, allow_refusal=dtype == torch.float64
    )


def test_one_export_tells_three_outcomes_apart():
    found = sweep(["abs", "cummax", "digamma", "equal", "special.log_ndtr"], stock=True)
    kinds = {key.name: verdict.kind for key, verdict in found.items() if key.number == 0}
    assert kinds == {"abs": MATCH, "cummax": REFUSED, "digamma": REFUSED, "equal": REFUSED, "special.log_ndtr": WRONG}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y: [y * (1 + 1e-4)],
        lambda y: [y.double()],
        lambda y: [y[None]],
        lambda y: [y, y],
        lambda y: [y.index_fill(0, torch.tensor(0), torch.nan)],
        lambda y: [y.nan_to_num()],
    ],
    ids=["values", "dtype", "shape", "count", "nan", "infinity"],
)
def test_the_judge_sees_each_kind_of_fault(spoil):
    sample = Sample(torch.exp, ((torch.tensor([0.5, 1, 200]),), {}))
    want = eager(sample)
    assert judge(sample, [want[0] * (1 + 2**-23)], want).kind == MATCH
    assert judge(sample, spoil(want[0]), want).kind == WRONG


def test_the_judge_takes_a_stable_order_of_ties_and_no_other_items():
    x = torch.randn(9000).round()
    sample, order = Sample(torch.argsort, ((x,), {})), x.argsort(stable=True)
    assert judge(sample, [order], eager(sample)).kind == MATCH
    assert judge(sample, [order.flip(0)], eager(sample)).kind == WRONG


def test_random_samples_are_left_out():
    assert eager(Sample(torch.rand_like, ((torch.ones(3),), {}))) is None


@pytest.mark.parametrize("dtype", results.DTYPES)
def test_a_seeded_slice_of_the_sweep_has_nothing_wrong_or_lost(dtype):
    """Only what the stock exporter does not get right may be refused. Set SWEEP_SEED for another slice."""
    torch_type, rng = getattr(torch, dtype), random.Random(f"{dtype} {os.environ.get('SWEEP_SEED', 0)}")
    counts = {name: len(samples_of(name, torch_type)) for name in rng.sample(list(entries(["*"], torch_type)), SLICE)}
    keys = [Key(name, torch_type, rng.randrange(count)) for name, count in counts.items() if count]
    if OLD_RUNTIME:  # Its TopK ends the process on an empty tensor.
        keys = [key for key in keys if all(x.numel() for x in key.sample.tensors)]
    found = run_samples(keys, stock=False)
    assert sum(verdict.kind == MATCH for verdict in found.values()) > SLICE / 2
    assert not [f"{key}: {verdict.why}" for key, verdict in found.items() if verdict.kind == WRONG]
    stock = run_samples([key for key, verdict in found.items() if verdict.kind == REFUSED], stock=True)
    assert not [f"{key}: {found[key].why}" for key, verdict in stock.items() if verdict.kind == MATCH]


def test_the_page_shows_the_stored_results():
    assert PAGE.read_text(encoding="utf-8") == page(results.FOLDER), "run python -m tools.sweep --report"
