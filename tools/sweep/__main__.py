"""Export PyTorch's OpInfo samples, and print those that do not match. Exits with 1 if any is silently wrong."""

import argparse
import collections
import functools
import gc
import logging
import multiprocessing
import os
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch
import torch._export.utils

from tools.quick_exports import cache_torchlib_signatures
from tools.sweep import results
from tools.sweep.exports import BATCH, run_samples
from tools.sweep.report import write_page
from tools.sweep.samples import entries, named_like, samples_of, spread
from tools.sweep.verdicts import MATCH, NOT_RUN, REFUSED, WRONG, Verdict

CPU_SECONDS_FOR_A_BATCH = 90


def _job(name: str, dtype: torch.dtype, numbers: list[int], stock: bool) -> dict[int, Verdict]:
    # The timer's signal ends the process, even inside ONNX Runtime.
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_FOR_A_BATCH)
    return run_samples(name, dtype, numbers, stock)


def _silence() -> None:
    """torch prints the whole graph of a capture that fails."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


class Worker:
    """A second process, so that a crash or a hang costs one sample."""

    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _silence)

    def run(self, name: str, dtype: torch.dtype, numbers: list[int], stock: bool) -> dict[int, Verdict]:
        try:
            return self._pool.submit(_job, name, dtype, numbers, stock).result()
        except BrokenProcessPool:
            self.__init__()
        if len(numbers) == 1:
            return {numbers[0]: Verdict(REFUSED, "it crashes or hangs")}
        return self.run(name, dtype, numbers[::2], stock) | self.run(name, dtype, numbers[1::2], stock)


def _warm_up() -> None:
    """Do once what every export would do again, before any worker is forked."""
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    cache_torchlib_signatures()
    for name in ("_materialize_cpp_cia_ops", "_is_preservable_cia_op"):
        setattr(torch._export.utils, name, functools.cache(getattr(torch._export.utils, name)))
    run_samples("abs", torch.float32, [0], stock=False)
    gc.freeze()
    gc.set_threshold(100_000)


def _sweep_entry(worker: Worker, name: str, dtype_name: str, options: argparse.Namespace) -> str:
    dtype, exporter = getattr(torch, dtype_name), "stock" if options.stock else "faithful"
    samples, started = samples_of(name, dtype), time.monotonic()
    letters = list(results.load(options.results, dtype_name, exporter).get(name, ""))
    if not (options.resume or options.retry) or len(letters) != len(samples):
        letters = [NOT_RUN] * len(samples)
    numbers = spread(len(samples))[: options.samples]
    if options.stock:
        # Whatever the cap, these tell whether a sample was lost.
        faithful = results.load(options.results, dtype_name, "faithful").get(name, "")[: len(samples)]
        numbers += [number for number, kind in enumerate(faithful) if kind in (REFUSED, WRONG)]
    again = [number for number, kind in enumerate(letters) if kind in (options.retry or "")]
    numbers = sorted({*again, *(number for number in numbers if letters[number] == NOT_RUN)})
    shown = collections.Counter()
    for start in range(0, len(numbers), BATCH):
        for number, (kind, why) in worker.run(name, dtype, numbers[start : start + BATCH], options.stock).items():
            letters[number] = kind
            shown[kind] += 1
            if why and (options.verbose or shown[kind] <= (3 if kind == WRONG else 1)):
                label = "WRONG" if kind == WRONG else "refused"
                print(f"  {label} {dtype_name} {name}[{number}] {samples[number]}: {why}")
        results.store(options.results, dtype_name, exporter, name, "".join(letters))
    if numbers:
        counts = f"{letters.count(MATCH)} match, {letters.count(REFUSED)} refused, {letters.count(WRONG)} wrong"
        print(f"{dtype_name} {exporter} {name}: {counts} ({time.monotonic() - started:.1f} s)", flush=True)
    return "".join(letters)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.sweep", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="entry names, with wildcards: 'fft.*' stft")
    parser.add_argument("--dtype", action="append", choices=results.DTYPES, help="may be repeated; default: float32")
    parser.add_argument("--stock", action="store_true", help="leave faithful_ops out")
    parser.add_argument("--skip", action="append", default=[], metavar="PATTERN", help="leave these entries out")
    parser.add_argument("--samples", type=int, metavar="N", help="run N samples of each entry, not all")
    parser.add_argument("--resume", action="store_true", help="run only the samples that have no stored verdict")
    parser.add_argument("--retry", choices=["W", "r", "Wr"], help="resume, and rerun the wrong (W) or refused (r)")
    parser.add_argument("--results", type=Path, default=results.FOLDER, metavar="FOLDER", help="where verdicts go")
    parser.add_argument("--verbose", action="store_true", help="print every sample that does not match")
    parser.add_argument("--report", action="store_true", help="only write docs/coverage.md from the stored verdicts")
    options = parser.parse_args()
    if options.report:
        write_page(options.results)
        return 0
    jobs = [
        (name, dtype)
        for dtype in options.dtype or ["float32"]
        for name in entries(options.patterns, getattr(torch, dtype))
        if not named_like(name, options.skip)
    ]
    if not jobs:
        parser.error(f"no entry is named like {' or '.join(options.patterns)}")
    _warm_up()
    worker = Worker()
    found = [_sweep_entry(worker, name, dtype, options) for name, dtype in jobs]
    wrong, refused = sum(WRONG in x for x in found), sum(REFUSED in x and WRONG not in x for x in found)
    print(f"{len(found)} entries: {wrong} silently wrong, {refused} refused in part or whole")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
