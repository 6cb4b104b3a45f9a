"""Export PyTorch's OpInfo samples, and print those that do not match. Exits with 1 if any is silently wrong."""

import argparse
import collections
import contextlib
import gc
import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import torch
from onnxscript import rewriter

from faithful_ops.onnx.optimizer import only_at_its_op
from tools.quick_exports import make_exports_quick
from tools.sweep import results, sizes
from tools.sweep.exports import BATCH, run_samples
from tools.sweep.report import write_page
from tools.sweep.samples import Key, entries, named_like, samples_of, spread
from tools.sweep.verdicts import NOT_RUN, REFUSED, WRONG, Verdict

CPU_SECONDS_FOR_A_BATCH = 300
BATCHES_FOR_A_WORKER = 10  # torch keeps something of each export, which slows a process down.
_WORDS = {WRONG: "WRONG", REFUSED: "refused", sizes.STOPS: "stops", sizes.MUST_STOP: "must stop"}

Job = Callable[[list[Any], bool], dict[Any, Verdict]]
"""Gives a verdict for each key, with the stock exporter or ours."""


def _timed(job: Job, keys: list[Any], stock: bool) -> dict[Any, Verdict]:
    # The timer's signal ends the process, even inside ONNX Runtime.
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_FOR_A_BATCH)
    return job(keys, stock)


def _silence() -> None:
    """torch prints the whole graph of a capture that fails."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


class Worker:
    """A second process, so that a crash or a hang costs one sample."""

    def __init__(self, job: Job = run_samples) -> None:
        self._job, self._batches = job, 0
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _silence)

    def close(self) -> None:
        self._pool.shutdown()

    def run(self, keys: list[Any], stock: bool) -> dict[Any, Verdict]:
        if self._batches == BATCHES_FOR_A_WORKER:
            self.close()
            self.__init__(self._job)
        self._batches += 1
        try:
            return self._pool.submit(_timed, self._job, keys, stock).result()
        except BrokenProcessPool:
            self.__init__(self._job)
        if len(keys) == 1:
            return {keys[0]: Verdict(REFUSED, "it crashes or hangs")}
        return self.run(keys[: len(keys) // 2], stock) | self.run(keys[len(keys) // 2 :], stock)


def warm_up(job: Job, key: Any) -> None:
    """Do once what every export would do again, before any worker is forked."""
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    make_exports_quick()
    rewriter._DEFAULT_REWRITE_RULES = tuple(map(only_at_its_op, rewriter._DEFAULT_REWRITE_RULES))
    job([key], False)
    gc.freeze()


def _sweep(worker: Worker, names: list[str], dtype_name: str, options: argparse.Namespace) -> bool:
    """Whether any of these entries has a sample that is silently wrong."""
    dtype, exporter = getattr(torch, dtype_name), "stock" if options.stock else "faithful"
    stored, faithful = (results.load(options.results, dtype_name, which) for which in (exporter, "faithful"))
    letters, keys = {}, []
    for name in names:
        count = len(samples_of(name, dtype))
        keep = (options.resume or options.retry) and len(stored.get(name, "")) == count
        letters[name] = list(stored[name] if keep else NOT_RUN * count)
        if options.sizes:
            chosen = set(sizes.chosen_samples(name, dtype)[: options.samples or sizes.SAMPLES])
        else:
            chosen = set(spread(count)[: options.samples])
        if options.stock and not options.sizes:
            # Whatever the cap, these tell whether a sample was lost.
            chosen |= {number for number, kind in enumerate(faithful.get(name, "")) if kind in (REFUSED, WRONG)}
        keys += [
            Key(name, dtype, number)
            for number, kind in enumerate(letters[name])
            if kind in (options.retry or "") or (kind == NOT_RUN and number in chosen)
        ]
    shown = collections.Counter()
    batch = sizes.BATCH if options.sizes else BATCH
    for start in range(0, len(keys), batch):
        verdicts = worker.run(keys[start : start + batch], options.stock)
        for key, (kind, why) in verdicts.items():
            letters[key.name][key.number] = kind
            shown[key.name, kind] += 1
            if why and (options.verbose or shown[key.name, kind] <= (3 if kind == WRONG else 1)):
                print(f"{_WORDS[kind]} {key}: {why}", flush=True)
        for name in {key.name for key in verdicts}:
            results.store(options.results, dtype_name, exporter, name, "".join(letters[name]))
    wrong = [name for name in names if WRONG in letters[name]]
    refused = sum(REFUSED in x and WRONG not in x for x in letters.values())
    print(f"{dtype_name}, {exporter}: ran {len(keys)} samples. Of {len(names)} entries, {refused} are refused", end="")
    print(f" in part or whole, and {len(wrong)} are silently wrong", *wrong, flush=True)
    return bool(wrong)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.sweep", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="entry names, with wildcards: 'fft.*' stft")
    parser.add_argument("--dtype", action="append", choices=results.DTYPES, help="may be repeated; default: float32")
    parser.add_argument("--stock", action="store_true", help="leave faithful_ops out")
    parser.add_argument("--skip", action="append", default=[], metavar="PATTERN", help="leave these entries out")
    parser.add_argument("--samples", type=int, metavar="N", help="run N samples of each entry, not all")
    parser.add_argument("--resume", action="store_true", help="run only the samples that have no stored verdict")
    parser.add_argument("--retry", metavar="Wrs", help="resume, and rerun the wrong (W), refused (r) or stopped (s)")
    parser.add_argument("--sizes", action="store_true", help="leave every axis free, and run at other sizes")
    parser.add_argument("--results", type=Path, metavar="FOLDER", help="where verdicts go")
    parser.add_argument("--verbose", action="store_true", help="print every sample that does not match")
    parser.add_argument("--report", action="store_true", help="only write the coverage page, from the stored verdicts")
    options = parser.parse_args()
    options.results = options.results or (sizes.FOLDER if options.sizes and not options.report else results.FOLDER)
    if options.report:
        write_page(options.results)
        return 0
    jobs = {
        dtype: [name for name in entries(options.patterns, getattr(torch, dtype)) if not named_like(name, options.skip)]
        for dtype in options.dtype or ["float32"]
    }
    if not any(jobs.values()):
        parser.error(f"no entry is named like {' or '.join(options.patterns)}")
    warm_up(run_samples, Key("abs", torch.float32, 0))
    with contextlib.closing(Worker(sizes.run_resized if options.sizes else run_samples)) as worker:
        return max(int(_sweep(worker, names, dtype, options)) for dtype, names in jobs.items())


if __name__ == "__main__":
    sys.exit(main())
