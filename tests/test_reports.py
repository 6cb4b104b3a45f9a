"""The public bug reports that started the project."""

import torch
from torch import fft, randn, tensor

from tests.harness import Case, accurate, check, exact, rounded_once

aten = torch.ops.aten


def test_onnxscript_1056_minus_one_is_no_padding_row(provider):
    def fn(w, i, o, s):
        return aten._embedding_bag_forward_only(w, i, o, False, 0, False, s, False, -1)[0]

    args = randn(10, 5).half(), tensor([4, 9, 3, 0, 9]), tensor([0, 3]), randn(5).half()
    check(rounded_once("", None, fn, *args), provider)


def test_tvm_12485_all_nine_arguments(provider):
    def fn(w, i, o, s):
        return aten.embedding_bag(w, i, o, False, 0, True, s, True, 2)[0]

    check(
        accurate("", None, fn, randn(6, 4), tensor([1, 2, 4, 5, 4, 3, 2, 0]), tensor([0, 4, 4, 8]), randn(8)), provider
    )


def test_pytorch_113444_long_convolution_has_its_full_length(provider):
    def fn(u, k):
        y = fft.irfft(fft.rfft(u, n=2048) * (fft.rfft(k, n=2048) / 2048), n=2048, norm="forward")
        assert y.shape[-1] == 2048
        return y, y[..., :1024] + u

    check(accurate("", None, fn, torch.rand(1, 8, 1024), torch.rand(8, 1024), forbid=("DFT",)), provider)


def test_alpha_rounds_once(provider):
    args = tensor([-8.35]).half(), tensor([-2.338]).half()
    check(
        Case("", None, lambda a, b: torch.add(a, b, alpha=-3.125), args, expect=lambda *_: tensor([-1.0459]).half()),
        provider,
    )


def test_onnxruntime_18228_an_extra_output_changes_nothing(provider):
    x = (3 * randn(64, 64)).half()
    check(Case("", None, lambda x: torch.sin((x * x).double()), (x,), 1e-15), provider)
    check(Case("", None, lambda x: (torch.sin((y := x * x).double()), y.T), (x,), 1e-15), provider)
    check(exact("", None, lambda x: (x * x).double(), x, options={"only": ["arithmetic"]}), provider)
