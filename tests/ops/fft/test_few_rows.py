"""The default file has a way of its own for a few short transforms."""

import pytest
import torch
from torch import fft, randn

from faithful_ops.onnx.graph import FLOAT
from faithful_ops.ops.fft.few_rows import most_rows
from tests.cases.fft import crandn
from tests.harness import ANY, accurate, check


def transforms(x, z):
    n = x.shape[1]
    inverses = fft.irfft(z, n), fft.irfft(fft.rfft(x) * z[:, : n // 2 + 1], n), fft.ifft(z, norm="ortho")
    return fft.rfft(x), fft.rfft(x[:, :100], n).abs(), fft.fft(x), *inverses


def test_rows_on_both_sides_of_the_limit():
    few = most_rows(n := 270, False, FLOAT)
    first, *more = ((randn(rows, n), crandn(rows, n)) for rows in (2, 1, few // 2, few, few + 1))
    check(accurate("", None, transforms, *first, dynamic=({0: ANY},) * 2, more=more))


@pytest.mark.parametrize(("rows", "n"), [(2, 225), (1, 2048)])
def test_a_fixed_number_of_rows(rows, n):
    check(accurate("", None, transforms, randn(rows, n), crandn(rows, n)))


def test_frames_on_both_sides_of_the_limit():
    def spectra(x):
        z = torch.stft(x, 256, 100, 200, torch.hann_window(200, dtype=x.dtype), center=False, return_complex=True)
        return z, torch.stft(x[0], 256, 64, center=False, onesided=False, return_complex=True).abs()

    more = [(randn(shape),) for shape in ((1, 256), (1, 705), (1, 956), (1, 1056), (4, 455), (3, 456))]
    check(accurate("", None, spectra, randn(2, 400), dynamic=({0: ANY, 1: ANY},), more=more))
