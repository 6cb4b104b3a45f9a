"""Exporting, loading and timing, for all the benchmarks."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
import onnxruntime
import torch

from tests import harness


@dataclass
class Workload:
    fn: Callable[..., Any]
    args: tuple[torch.Tensor, ...]
    dynamic: tuple[Any, ...] | None = None
    rival: "Workload | None" = None
    """The same job, or the least that it could cost, written another way and given to the stock exporter."""
    options: dict[str, Any] = field(default_factory=dict)
    example: tuple[torch.Tensor, ...] | None = None
    """What the file is exported with, if not with the `args` that it is timed on."""


def export(work: Workload, faithful: bool) -> onnx.ModelProto:
    return harness.export(work.fn, work.example or work.args, work.dynamic, stock=not faithful, **work.options)


def load(model: onnx.ModelProto, args: Sequence[torch.Tensor], threads: int = 1) -> Callable[[], Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    # Or the threads of a session that has had its turn would take the cores from the next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    feeds = {spec.name: arg.numpy() for spec, arg in zip(session.get_inputs(), args, strict=True)}
    return lambda: session.run(None, feeds)[0]


def best_times(runs: Sequence[Callable[[], Any]], rounds: int) -> list[float]:
    """Each run's best time in ms. They take turns, so that noise hits them alike. A turn has at least two calls."""
    best = [float("inf")] * len(runs)
    for _ in range(rounds):
        for index, run in enumerate(runs):
            calls, until = 0, time.perf_counter() + 0.002
            while calls < 2 or time.perf_counter() < until:
                start = time.perf_counter()
                run()
                calls, best[index] = calls + 1, min(best[index], 1e3 * (time.perf_counter() - start))
    return best
