"""How embedding_bag's time and peak memory grow. Prints a Markdown table. Linux with glibc only."""

import ctypes
import logging
import re
import tempfile
import warnings
from pathlib import Path

import onnxruntime
import torch

import faithful_ops
from benchmarks.timing import best_times
from benchmarks.workloads import ANY, DIM, ROWS, around

SHAPES = {
    "2,048 x 32": lambda: around(2048, 32),
    "20,480 x 32": lambda: around(20_480, 32),
    "4,096 x 2": lambda: around(4096, 2),
    "40,960 x 2": lambda: around(40_960, 2),
    "one of 20,000 among 2,047 of 2": lambda: torch.tensor([20_000] + [2] * 2047),
    "one of 200,000 among 20,470 of 2": lambda: torch.tensor([200_000] + [2] * 20_470),
    "20,480 with bag k of 60,000 / k": lambda: 60_000 // torch.arange(1, 20_481),
    "100,000 x 100": lambda: around(100_000, 100),
}
SMALL = 1000
# 2.3 GB, past the size that a protobuf can hold.
HUGE = 9_000_000


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(path: Path, layer: torch.nn.EmbeddingBag, name: str) -> None:
    lengths = SHAPES[name]()
    args = torch.randint(layer.num_embeddings, (int(lengths.sum()),)), lengths.cumsum(0) - lengths
    feeds = dict(zip(("input", "offsets"), (arg.numpy() for arg in args), strict=True))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    ctypes.CDLL(None).malloc_trim(0)  # or the run would reuse freed pages, unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    # A mapped table's pages are the file's own, not a copy.
    before = _megabytes("VmRSS") - _megabytes("RssFile")
    (got,) = session.run(None, feeds)
    peak = _megabytes("VmHWM") - _megabytes("RssFile") - before
    want = layer(*args).detach()
    assert (torch.from_numpy(got) - want).norm() < 1e-4 * want.norm()
    (ms,), count = best_times([lambda: session.run(None, feeds)], 3), len(args[0])
    cells = name, f"{layer.num_embeddings:,}", f"{count:,}", f"{ms:.3g}", f"{1e6 * ms / count:.0f}"
    print(f"| {' | '.join(cells)} | {peak:.0f} | {count * DIM * 4 / 2**20:.0f} |", flush=True)


def main() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    print("| bags | table rows | indices | ms | ns an index | peak MB | indices x dim, MB |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for rows, names in ((ROWS, list(SHAPES)), (SMALL, ["100,000 x 100"]), (HUGE, ["20,480 x 32"])):
            layer, path = torch.nn.EmbeddingBag(rows, DIM, mode="sum").eval(), Path(folder, f"{rows}.onnx")
            example = torch.arange(9), torch.tensor([0, 4, 7])
            faithful_ops.export(layer, example, path, dynamic_shapes=({0: ANY}, {0: ANY}), verbose=False)
            for name in names:
                measure(path, layer, name)


if __name__ == "__main__":
    main()
