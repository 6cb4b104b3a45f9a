"""Models with many tables. Prints Markdown tables. Linux only.

usage: python -m benchmarks.recommenders [26] [200] [dlrm]
"""

import functools
import logging
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from benchmarks.timing import Workload, best_times, export, load
from examples import recommender
from tests.harness import ANY, nodes

BATCH = 1024
# A process of its own has no freed pages to reuse, and does not hold torch.
_PEAK_GROWTH = """
import sys, numpy, onnxruntime
def peak(): return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
feeds, options, before = dict(numpy.load(sys.argv[2])), onnxruntime.SessionOptions(), peak()
options.intra_op_num_threads = 1
onnxruntime.InferenceSession(sys.argv[1], options, ["CPUExecutionProvider"]).run(None, feeds)
print((peak() - before) * 1024)
"""


class Bags(nn.ModuleList):
    def forward(self, *args: Tensor) -> Tensor:
        return torch.cat([bag(i, o) for bag, i, o in zip(self, args[::2], args[1::2], strict=True)], 1)


def _row(*cells: Any) -> None:
    print("| " + " | ".join(f"{x:.3g}" if isinstance(x, float) and x < 1000 else str(x) for x in cells) + " |")


def _header(*names: str) -> None:
    print(f"\n| {' | '.join(names)} |\n" + "|---" * len(names) + "|")


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    return work(), time.process_time() - start


def _request(tables: int, samples: int) -> tuple[Tensor, ...]:
    lengths = torch.randint(1, 20, (tables, samples))
    return tuple(x for own in lengths for x in (torch.randint(1000, (int(own.sum()),)), own.cumsum(0) - own))


def many_tables(count: int) -> None:
    """Tables of 1,000 x 16, and bags of 1 to 19."""
    model, one = Bags(nn.EmbeddingBag(1000, 16, mode="sum") for _ in range(count)), _request(count, 1)
    work = Workload(model, _request(count, 3), ({0: ANY},) * 2 * count)
    export(Workload(model[0], work.args[:2]), faithful=True)  # The first export fills torch's caches.
    rows, runs = [], []
    for name in ("stock", "faithful"):
        file, exporting = _timed(functools.partial(export, work, name == "faithful"))
        run, loading = _timed(functools.partial(load, file, one))
        assert np.allclose(run(), model(*one), atol=1e-5)
        rows.append((count, name, len(list(nodes(file.graph))), exporting, round(1e3 * loading)))
        runs.append(run)
    for row, ms in zip(rows, best_times(runs, 30), strict=True):
        _row(*row, ms)


def _file_figures(model: recommender.DLRM, folder: Path, requests: list[Any]) -> tuple[list[int], list[Any]]:
    """Its size in MB, its time to load in ms and its memory in MB. And a run for each request."""
    folder.mkdir()
    recommender.export(model, path := folder / "model.onnx")
    size = sum(file.stat().st_size for file in folder.iterdir())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, loading = _timed(lambda: onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]))
    names = [spec.name for spec in session.get_inputs()]
    feeds = [{name: x.numpy() for name, x in zip(names, (d, *i, *o), strict=True)} for d, i, o in requests]
    want = model(*requests[-1])
    assert (torch.from_numpy(session.run(None, feeds[-1])[0]) - want).norm() < 1e-5 * want.norm()
    np.savez(saved := folder / "feeds.npz", **feeds[-1])
    memory = int(subprocess.check_output([sys.executable, "-c", _PEAK_GROWTH, path, saved]))
    figures = [round(size / 1e6), round(1e3 * loading), round(memory / 1e6)]
    return figures, [functools.partial(session.run, None, x) for x in feeds]


def dlrm() -> None:
    wide = recommender.DLRM().eval()
    requests, rows, runs = [wide.request(1), wide.request(BATCH)], list[Any](), []
    with tempfile.TemporaryDirectory() as folder:
        for name, model in (("float32", wide), ("four bits", recommender.with_four_bit_tables(wide))):
            figures, of_file = _file_figures(model, Path(folder, name), requests)
            rows += [(f"eager, {name}", "", "", ""), (f"file, {name}", *figures)]
            runs += [*(functools.partial(model, *request) for request in requests), *of_file]
        times = best_times(runs, 10)
    _header("DLRM", "file MB", "load ms", "peak MB", "1 sample, ms", f"{BATCH:,} samples, ms")
    for row, one, many in zip(rows, times[::2], times[1::2], strict=True):
        _row(*row, one, many)


@torch.no_grad()
def main(parts: list[str]) -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    if counts := [int(part) for part in parts if part != "dlrm"]:
        _header("tables", "file", "nodes", "export s", "load ms", "1 sample, ms")
    for count in counts:
        many_tables(count)
    if "dlrm" in parts:
        dlrm()


if __name__ == "__main__":
    main(sys.argv[1:] or ["26", "200", "dlrm"])
