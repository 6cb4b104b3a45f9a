"""The tuned kernels give the results of their reference forms. test_parity.py holds those to eager."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import fft, randn

from faithful_ops.diagnose.runtime import Runner
from tests.cases.embedding_bag import ALL_DYNAMIC, MODES, RAGGED, bags, ragged
from tests.harness import ANY, U, assert_matches, export, op_types
from tests.ops.reference_forms import noting_lowered, with_reference_forms


def tuned_and_plain(fn, args, dynamic=None):
    with noting_lowered() as lowered:
        tuned = export(fn, args, dynamic, skip=["guards"])
    plain = with_reference_forms(*lowered)
    return [Runner(file, threads=1) for file in (tuned, plain)], op_types(plain)


def in_every_mode(w, i, o):
    return [ragged(mode=mode, padding_idx=padding)(w, i, o) for mode, padding in zip(MODES, (None, 0, 1), strict=True)]


@functools.cache
def any_bags():
    runs, ops = tuned_and_plain(in_every_mode, bags(RAGGED), ALL_DYNAMIC)
    assert not ops & {"Loop", "Scan"}
    return runs


@settings(max_examples=30)
@given(
    lengths=st.lists(st.integers(0, 6) | st.integers(0, 700), min_size=1, max_size=90),
    seed=st.integers(0, 999),
    poison=st.lists(st.sampled_from([torch.nan, torch.inf, -torch.inf]), max_size=2),
)
def test_tuned_bags(lengths, seed, poison):
    torch.manual_seed(seed)
    w, i, o = bags(lengths)
    for value in poison:
        w[torch.randint(50, ()), torch.randint(8, ())] = value
    (*tuned, tuned_max), (*plain, plain_max) = (run([w, i, o]) for run in any_bags())
    assert_matches([tuned_max], plain_max)
    # Any order of adding n items is within n roundings of their absolute sum.
    scales = in_every_mode(w.nan_to_num(0, 0, 0).abs().double(), i, o)
    roundings = torch.tensor(lengths)[:, None] + 2
    for got, want, scale in zip(tuned, plain, scales, strict=False):
        finite = want.isfinite()
        assert_matches([got[~finite]], want[~finite])
        assert ((got - want).abs() <= roundings * U[torch.float32] * scale)[finite].all()


@settings(max_examples=4)
@given(
    n=st.integers(2, 20) | st.integers(2, 2000),
    dims=st.sampled_from([(0,), (1, 0), (0, 1)]),
    norm=st.sampled_from(["backward", "forward", "ortho"]),
    hop=st.integers(1, 300),
    onesided=st.booleans(),
)
def test_tuned_transforms(n, dims, norm, hop, onesided):
    def transforms(x, z, window):
        frames = torch.stft(x.flatten(), n, hop, None, window, False, onesided=onesided, return_complex=True)
        return fft.rfftn(x, None, dims, norm), fft.irfftn(z, None, dims, norm), fft.ifftn(z, None, dims, norm), frames

    args = randn(n, 3), randn(n, 3, dtype=torch.complex64), torch.rand(n)
    (tuned, plain), ops = tuned_and_plain(transforms, args)
    assert "DFT" in ops and "MatMul" not in ops
    assert_matches(tuned(args), plain(args), 1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_tuned_add_and_sub(dtype):
    def scaled(a, b):
        return [f(a, other, alpha=k) for f in (torch.add, torch.sub) for other, k in [(b, 0.3), (b, -1e-7), (0.1, 3)]]

    (tuned, plain), _ = tuned_and_plain(scaled, tuple(randn(2, 9).to(dtype)), ({0: ANY}, {0: ANY}))

    @settings(max_examples=20)
    @given(seed=st.integers(0, 999), spread=st.integers(1, 12), special=st.sampled_from([0.0, torch.inf, torch.nan]))
    def holds(seed, spread, special):
        torch.manual_seed(seed)
        args = (randn(2, 999) * 2.0 ** torch.randint(-spread, spread, (2, 999))).to(dtype)
        args[0, :2] = args[1, 1:3] = special
        assert_matches(tuned(list(args)), plain(list(args)))

    holds()
