"""Draw docs/generated/fft-lengths.png: rfft's error and time by length, for eager, the stock export and ours."""

import logging
import warnings
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch

from benchmarks.timing import Workload, best_times, export, load
from benchmarks.workloads import ANY
from tests.harness import relative_error
from tools.quick_exports import make_exports_quick

POWERS_OF_TWO = [2**k for k in range(2, 21, 2)]
SMOOTH = [12, 100, 400, 960, 6000, 16_000, 44_100, 480_000]
PRIMES = [7, 127, 131, 1009, 4099, 16_381, 131_071, 1_048_573]


def transform(x: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(torch.fft.rfft(x))


def main() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    make_exports_quick()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    lengths = sorted(POWERS_OF_TWO + SMOOTH + PRIMES)
    any_length = export(Workload(transform, (torch.randn(2, 9),), ({0: ANY, 1: ANY},)), True)
    errors, times = defaultdict(list), defaultdict(list)
    for n in lengths:
        x = torch.randn(max(1, 2**18 // n), n)
        runs = {
            "PyTorch": lambda x=x: transform(x),
            "stock export": load(export(Workload(transform, (x,)), False), [x]),
            "faithful, static length": load(export(Workload(transform, (x,)), True), [x]),
            "faithful, dynamic length": load(any_length, [x]),
        }
        for (name, run), ms in zip(runs.items(), best_times(list(runs.values()), 1), strict=True):
            errors[name].append(relative_error(run(), transform(x.double())))
            times[name].append(1e6 * ms / (x.numel() * np.log2(n)))
    figure, axes = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    for axis, series, label in zip(axes, (errors, times), ("relative L2 error", "ns / (n log2 n)"), strict=True):
        for name, values in series.items():
            axis.loglog(lengths, values, "o", markersize=4, label=name)
            print(f"{label:18}{name:26}{min(values):9.2g} to {max(values):.2g}")
        axis.set(xlabel="length n (powers of two, smooth lengths and primes)", ylabel=label)
        axis.grid(alpha=0.3)
    axes[0].legend()
    figure.savefig(Path(__file__).parent.parent / "docs/generated/fft-lengths.png", dpi=90)


if __name__ == "__main__":
    main()
