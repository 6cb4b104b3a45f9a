"""Where eager raises, no runtime may give plausible numbers: the run fails, or the affected results are NaN."""

import pytest
import torch
import torch.nn.functional as F
from torch import linalg, randn, tensor

from faithful_ops.diagnose.runtime import Runner
from tests.harness import ANY, assert_matches, export, op_types
from tests.targets.cuda_model import cuda_model
from tests.targets.table import need

TABLE = randn(10, 3)
GOOD, OFFSETS = tensor([1, 2, 4, 5, 6, 0]), tensor([0, 2, 4])


@pytest.fixture(
    params=[("cuda-model", "cpu"), ("cuda-model", "cuda"), ("webgpu", "cpu"), ("webgpu", "webgpu"), ("openvino",) * 2],
    ids="-".join,
)
def on_device(request):
    runtime, target = request.param
    if runtime != "cuda-model":
        need(runtime)

    def load(fn, args, dynamic=None):
        model = export(fn, args, dynamic, target=target)
        load.waits = bool(op_types(model) & {"If", "Loop"}) and target in ("cuda", "webgpu")
        if runtime == "cuda-model":
            return cuda_model(model, spare_models_products=True)
        return Runner(model, runtime, threads=1)

    return load


def stops_or_is_nan(run, args):
    try:
        return all(x.isnan().all() for x in run(args))
    except Exception:
        return True


@pytest.mark.parametrize("form", ["ragged", "dynamic", "equal", "padded"])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_bad_index_spoils_its_own_bag(on_device, mode, form):
    def bags(table, indices, offsets):
        if form == "equal":
            return F.embedding_bag(indices.view(3, 2), table, mode=mode) + 0 * offsets[0]
        return F.embedding_bag(indices, table, offsets, mode=mode, padding_idx=6 if form == "padded" else None)

    run = on_device(bags, (TABLE, GOOD, OFFSETS), (None, {0: ANY}, {0: ANY}) if form == "dynamic" else None)
    want = bags(TABLE, GOOD, OFFSETS)
    assert_matches(run([TABLE, GOOD, OFFSETS]), want, 1e-6)
    want[1] = torch.nan
    for bad in (10, -1, -11, 2**30):
        assert_matches(run([TABLE, GOOD.index_fill(0, tensor(3), bad), OFFSETS]), want, 1e-6)
    assert not on_device.waits


@pytest.mark.parametrize("offsets", [[1], [-1], [1, 2, 4], [0, 4, 2], [0, 2, 7]], ids=str)
def test_bad_offsets_spoil_every_bag(on_device, offsets):
    def bags(table, indices, offsets):
        return F.embedding_bag(indices, table, offsets)

    run = on_device(bags, (TABLE, GOOD, OFFSETS), (None, {0: ANY}, {0: ANY}))
    assert_matches(run([TABLE, GOOD, OFFSETS]), bags(TABLE, GOOD, OFFSETS), 1e-6)
    assert stops_or_is_nan(run, [TABLE, GOOD, tensor(offsets)])


@pytest.mark.parametrize("count", [2, 300])
@pytest.mark.parametrize(
    "fn",
    [
        linalg.inv,
        linalg.cholesky,
        torch.cholesky_inverse,
        lambda a: linalg.solve(a, a[0, :, :1] + 1),
        lambda a: linalg.lu_factor(a).LU,
    ],
    ids=["inv", "cholesky", "cholesky_inverse", "solve", "lu_factor"],
)
def test_a_singular_matrix_spoils_its_own_results(on_device, fn, count):
    good = (torch.eye(2) + 1).repeat(count, 1, 1)
    bad, want = good.clone(), fn(good)
    bad[1], run = tensor([[1.0, 0], [0, 0]]), on_device(fn, (good,))
    assert_matches(run([good]), want, 1e-5)
    want[1] = torch.nan
    assert_matches(run([bad]), want, 1e-5)


def packed(x, lengths):
    return torch.nn.utils.rnn.pack_padded_sequence(x, lengths).data.sum(0)


OTHERS = {
    "pivots": (lambda a: linalg.lu_factor(a).pivots, [torch.eye(2)], [torch.zeros(2, 2)]),
    "bincount": (torch.bincount, [tensor([1, 2])], [tensor([-1, 2])]),
    "variance": (lambda x: F.gaussian_nll_loss(x, x * 2, x), [torch.ones(2)], [-torch.ones(2)]),
    "cov": (lambda w: TABLE.cov(aweights=w), [torch.ones(3)], [tensor([1.0, -1, 3])]),
    "cov-of-nothing": (lambda w: TABLE.cov(aweights=w), [torch.ones(3)], [torch.zeros(3)]),
    "segments": (lambda n: torch.segment_reduce(TABLE, "sum", lengths=n), [tensor([4, 6])], [tensor([4, 5])]),
    "packing": (packed, [randn(3, 2), tensor([3, 2])], [randn(3, 2), tensor([2, 3])]),
    "istft": (lambda w: torch.istft(torch.ones(3, 4) * 1j, 4, 2, window=w), [torch.ones(4)], [torch.zeros(4)]),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_checks_on_data_show_too(on_device, name):
    fn, good, bad = OTHERS[name]
    with pytest.raises((RuntimeError, ValueError)):
        fn(*bad)
    run = on_device(fn, tuple(good))
    assert_matches(run(good), fn(*good), 1e-5)
    assert stops_or_is_nan(run, bad)
    assert stops_or_is_nan(Runner(export(fn, tuple(good))), bad)
