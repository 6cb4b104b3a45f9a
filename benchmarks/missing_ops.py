"""Searches, scans and distances at a usual size and at ten times that, and what the math family costs in layers.

python -m benchmarks.missing_ops
"""

import functools
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
import torch.nn.functional as F
from torch import Tensor, nn, randn

from benchmarks.timing import Workload, best_times, export, load

ANY = torch.export.Dim.DYNAMIC

# The inputs of each are made from a factor, 1 or 10.
GROWING: dict[str, tuple[Callable[..., Any], Callable[[int], tuple[Tensor, ...]]]] = {
    "searchsorted": (torch.searchsorted, lambda k: (randn(1000 * k).sort().values, randn(10_000 * k))),
    "median": (lambda x: x.median(1).values, lambda k: (randn(64, 1000 * k),)),
    "mode": (lambda x: x.mode(1).values, lambda k: (randn(64, 1000 * k).round(),)),
    "cumprod": (lambda x: x.cumprod(1), lambda k: (1 + randn(64, 1000 * k) / 100,)),
    "cummax": (lambda x: x.cummax(1).values, lambda k: (randn(64, 1000 * k),)),
    "bincount": (torch.bincount, lambda k: (torch.randint(1000 * k, (10_000 * k,)), randn(10_000 * k))),
    "cdist, p=1": (lambda a, b: torch.cdist(a, b, 1), lambda k: (randn(200 * k, 64), randn(200, 64))),
    "cdist, p=2": (torch.cdist, lambda k: (randn(200 * k, 64), randn(200, 64))),
    "lgamma": (torch.lgamma, lambda k: (9 * torch.rand(10_000 * k),)),
}


class _Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        step = after // before
        self.first, self.second = nn.Conv2d(before, after, 3, step, 1), nn.Conv2d(after, after, 3, 1, 1)
        self.shortcut = nn.Conv2d(before, after, 1, step) if step > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


def _resnet18() -> nn.Module:
    """With each batch norm folded into its convolution, as an export does."""
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    stem = nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    return nn.Sequential(*stem, *map(_Block, widths, widths[1:]), *head).eval()


def _beside_stock() -> dict[str, Workload]:
    weight = randn(64)
    return {
        "ResNet-18": Workload(_resnet18(), (randn(1, 3, 224, 224),)),
        "instance_norm": Workload(lambda x, w: F.instance_norm(x, weight=w, bias=w), (randn(1, 64, 256, 256), weight)),
        "group_norm": Workload(lambda x, w: F.group_norm(x, 8, w, w), (randn(1, 64, 128, 128), weight)),
    }


def files() -> dict[Any, onnx.ModelProto]:
    """One file serves both sizes."""
    found: dict[Any, onnx.ModelProto] = {}
    for name, (fn, inputs) in GROWING.items():
        pairs = zip(inputs(1), inputs(10), strict=True)
        free = tuple({axis: ANY for axis in range(a.ndim) if a.shape[axis] != b.shape[axis]} or None for a, b in pairs)
        found[name] = export(Workload(fn, inputs(1), free), faithful=True)
    return found | {
        (name, ours): export(work, ours) for name, work in _beside_stock().items() for ours in (False, True)
    }


def _most_bytes_from_a_node(model: onnx.ModelProto, args: tuple[Tensor, ...]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/run"
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        session.run(None, {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), args, strict=True)})
        events = json.loads(Path(session.end_profiling()).read_text(encoding="utf-8"))
    return max(int(event["args"].get("output_size", 0)) for event in events)


def report(models: dict[Any, onnx.ModelProto]) -> Iterator[str]:
    torch.set_num_threads(1)
    yield "| op | first input | file, ms | eager, ms | inputs and result, MB | most from one node, MB |"
    yield "| --- " * 6 + "|"
    for name, (fn, inputs) in GROWING.items():
        for args in map(inputs, (1, 10)):
            ours, eager = best_times([load(models[name], args), functools.partial(fn, *args)], rounds=3)
            job, most = sum(x.nbytes for x in (*args, fn(*args))), _most_bytes_from_a_node(models[name], args)
            figures = " | ".join(f"{figure:.2f}" for figure in (ours, eager, job / 1e6, most / 1e6))
            yield f"| `{name}` | {list(args[0].shape)} | {figures} |"
    yield "\n| model | input | stock, ms | faithful, ms | ratio |\n" + "| --- " * 5 + "|"
    for name, work in _beside_stock().items():
        stock, ours = best_times([load(models[name, each], work.args) for each in (False, True)], rounds=12)
        yield f"| {name} | {list(work.args[0].shape)} | {stock:.2f} | {ours:.2f} | {ours / stock:.2f} |"


if __name__ == "__main__":
    print(*report(files()), sep="\n")
