"""How the time of a transform grows with ten times the signal, from 1 to 10 minutes at 16 kHz. Prints a table."""

import functools
import logging
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import randn

from benchmarks.timing import Workload, best_times, export, load
from benchmarks.workloads import ANY, irfft, power_spectrum, rfft
from tools.quick_exports import make_exports_quick

MINUTE = 960_000


def cases() -> Iterator[tuple[str, Workload, Callable[[int], torch.Tensor]]]:
    """Each with a function from a number of samples to its input."""
    window = torch.hann_window(512)

    def stft(x: torch.Tensor) -> torch.Tensor:
        return torch.view_as_real(torch.stft(x, 512, 128, window=window, return_complex=True))

    def istft(z: torch.Tensor) -> torch.Tensor:
        return torch.istft(torch.view_as_complex(z), 512, 128, window=window)

    yield "power spectrum 400/160", power_spectrum(400, 160), lambda n: randn(1, n)
    yield "power spectrum 1024/256", power_spectrum(1024, 256), lambda n: randn(1, n)
    yield "stft 512/128", Workload(stft, (randn(1, 4000),), ({1: ANY},)), lambda n: randn(1, n)
    yield "istft 512/128", Workload(istft, (randn(1, 257, 9, 2),), ({2: ANY},)), lambda n: randn(1, 257, n // 128, 2)
    yield "rfft of 512, a row every 128", rfft(2, 512), lambda n: randn(n // 128, 512)
    yield "irfft of 960, a row every 480", irfft(2, 960), lambda n: randn(n // 480, 481, 2)


def main() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    make_exports_quick()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print("| transform | eager ms: 1 min | 10 min | ratio | faithful ms: 1 min | 10 min | ratio |\n" + "|---" * 7 + "|")
    for name, work, make in cases():
        model, inputs, cells = export(work, True), [make(MINUTE), make(10 * MINUTE)], [name]
        eager, ours = [functools.partial(work.fn, x) for x in inputs], [load(model, [x]) for x in inputs]
        for short, long in (best_times(eager, 1), best_times(ours, 4)):
            cells += [f"{short:.3g}", f"{long:.0f}", f"{long / short:.1f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
