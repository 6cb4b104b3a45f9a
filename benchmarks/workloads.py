"""What `python -m benchmarks` times."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import fft, randn

from benchmarks.timing import Workload
from examples.compare import Residual

ANY = torch.export.Dim.DYNAMIC
ROWS, DIM = 100_000, 64


def around(count: int, mean: int) -> torch.Tensor:
    return torch.randint(2 * mean + 1, (count,))


def _floor(table: torch.Tensor, indices: torch.Tensor, bags: int) -> Workload:
    """A dense Gather and ReduceSum over as many indices, in as many bags of equal length."""
    grid = indices.repeat(2)[: bags * round(len(indices) / bags)].view(bags, -1)
    return Workload(lambda i: F.embedding(i, table).sum(1), (grid,))


def ragged(lengths: torch.Tensor, weighted: bool = False, rows: int = ROWS, **options: Any) -> Workload:
    layer = torch.nn.EmbeddingBag(rows, DIM, **options)
    indices = torch.randint(rows, (int(lengths.sum()),))
    args = (indices, lengths.cumsum(0) - lengths, *[randn(len(indices))] * weighted)
    return Workload(layer, args, ({0: ANY},) * len(args), _floor(layer.weight.detach(), indices, len(lengths)))


def equal(bags: int, length: int, **options: Any) -> Workload:
    layer, indices = torch.nn.EmbeddingBag(ROWS, DIM, **options), torch.randint(ROWS, (bags, length))
    return Workload(layer, (indices,), ({0: ANY},), _floor(layer.weight.detach(), indices.flatten(), bags))


def skewed(longest: int, others: int) -> Workload:
    return ragged(torch.tensor([longest] + [2] * others), mode="sum")


def few_bags(lengths: list[int], **options: Any) -> Workload:
    """Exported for any number of bags, and timed on these."""
    return replace(ragged(torch.tensor(lengths), **options), example=ragged(around(64, 8), rows=1, **options).args)


def one_frame(n: int) -> Workload:
    """A step of a streaming denoiser."""

    def denoise(x: torch.Tensor) -> torch.Tensor:
        z = fft.rfft(x * torch.hann_window(n))
        return fft.irfft(z * z.abs().sigmoid(), n)

    return Workload(denoise, (randn(1, n),))


def rfft(rows: int, n: int) -> Workload:
    return Workload(lambda x: torch.view_as_real(fft.rfft(x)), (randn(rows, n),), ({0: ANY},))


def irfft(rows: int, n: int) -> Workload:
    spectrum = torch.view_as_real(fft.rfft(randn(rows, n)))
    return Workload(lambda z: fft.irfft(torch.view_as_complex(z), n), (spectrum,), ({0: ANY},))


def long_convolution() -> Workload:
    def convolve(u: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        return fft.irfft(fft.rfft(u, 2048) * fft.rfft(k, 2048), 2048)[..., :1024]

    return Workload(convolve, (randn(1, 512, 1024), randn(512, 1024)))


def power_spectrum(n: int, hop: int) -> Workload:
    """Of 30 seconds at 16 kHz. The rival is the Conv1d with a windowed DFT matrix that people write by hand."""
    window, audio = torch.hann_window(n), randn(1, 480_000)
    angles = torch.outer(torch.arange(n // 2 + 1), torch.arange(n)).double() * (2 * math.pi / n)
    basis = (torch.cat([angles.cos(), -angles.sin()]) * window).float()[:, None]

    def by_stft(x: torch.Tensor) -> torch.Tensor:
        return torch.view_as_real(torch.stft(x, n, hop, window=window, return_complex=True)).square().sum(-1)

    def by_convolution(x: torch.Tensor) -> torch.Tensor:
        squares = F.conv1d(F.pad(x[:, None], (n // 2, n // 2), "reflect"), basis, stride=hop).square()
        return squares[:, : n // 2 + 1] + squares[:, n // 2 + 1 :]

    return Workload(by_stft, (audio,), ({1: ANY},), Workload(by_convolution, (audio,), ({1: ANY},)))


GROUPS: dict[str, dict[str, Callable[[], Workload]]] = {
    "bag": {
        "sum, 2048 x 32": lambda: ragged(around(2048, 32), mode="sum"),
        "weighted, 2048 x 32": lambda: ragged(around(2048, 32), True, mode="sum"),
        "mean with padding, 2048 x 32": lambda: ragged(around(2048, 32), mode="mean", padding_idx=0),
        "max, 128 x 16": lambda: ragged(around(128, 16), mode="max"),
        "sum, 4096 x 2": lambda: ragged(around(4096, 2), mode="sum"),
        "one of 20,000 among 2,047 of 2": lambda: skewed(20_000, 2047),
        "2-D sum, 2048 x 32": lambda: equal(2048, 32, mode="sum"),
        "2-D mean with padding, 2048 x 32": lambda: equal(2048, 32, mode="mean", padding_idx=0),
    },
    "fft": {
        "rfft, 8192 x 64": lambda: rfft(8192, 64),
        "rfft, 1024 x 512": lambda: rfft(1024, 512),
        "irfft, 256 x 4096": lambda: irfft(256, 4096),
        "long convolution, 512 x 1024": long_convolution,
        "rfft, 3000 x 400": lambda: rfft(3000, 400),
        "irfft, 1024 x 960": lambda: irfft(1024, 960),
        "rfft, 32 x 16,000": lambda: rfft(32, 16_000),
        "rfft, 512 x 1009 (prime)": lambda: rfft(512, 1009),
        "irfft, 2048 x 257 (prime)": lambda: irfft(2048, 257),
        "rfft, 64 x 8191 (prime)": lambda: rfft(64, 8191),
        "rfft, 1 x 1,048,576": lambda: Workload(rfft(1, 1).fn, (randn(1, 2**20),)),
        "stft 400/160, 30 s": lambda: power_spectrum(400, 160),
        "stft 1024/256, 30 s": lambda: power_spectrum(1024, 256),
    },
    "small": {
        "one bag of 20": lambda: few_bags([20], mode="sum"),
        "one weighted bag of 100": lambda: few_bags([100], weighted=True, mode="sum"),
        "one bag of 300": lambda: few_bags([300], mode="sum"),
        "bags of 5 and 300": lambda: few_bags([5, 300], mode="sum"),
        "four bags, mean": lambda: few_bags([3, 12, 0, 7], mode="mean"),
        "one frame of 320": lambda: one_frame(320),
        "one frame of 512": lambda: one_frame(512),
        "one frame of 2048": lambda: one_frame(2048),
        "rfft, 1 x 512, any batch": lambda: replace(rfft(2, 512), args=(randn(1, 512),), example=(randn(2, 512),)),
        "rfft, 2 x 512, any batch": lambda: rfft(2, 512),
        "one frame of 256, any batch": lambda: replace(one_frame(256), dynamic=({0: ANY},), example=(randn(2, 256),)),
        "stft 256/64, 3 frames, any length": lambda: replace(
            power_spectrum(256, 64), args=(randn(1, 129),), rival=None
        ),
        "stft 512/128, 4 frames, any length": lambda: replace(
            power_spectrum(512, 128), args=(randn(1, 384),), rival=None
        ),
    },
    "half": {"float16 residual block, 512 x 256": lambda: Workload(Residual().half(), (randn(512, 256).half(),))},
}
RIVALS = {"bag": "floor", "fft": "Conv1d", "small": "floor"}
