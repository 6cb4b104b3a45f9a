"""Naming the call at which a trace stops following the model, at another size than it was traced at.

The trace and the model need not have the same ops, so they are compared by value. The call at fault is the first
whose result the trace computes at the example's size, and does not compute at the other.
"""

import collections
import contextlib
import itertools
import math
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from faithful_ops.diagnose import eager, places
from faithful_ops.diagnose.calls import Call, as_real
from faithful_ops.diagnose.report.records import Place, Step
from faithful_ops.diagnose.verify.replay import Replay, ReplayError
from faithful_ops.frontend import private


@dataclass(frozen=True)
class _Digest:
    """Enough of a tensor to recognise it, so that no run has to keep its values."""

    shape: torch.Size
    projection: float
    tolerance: float


def _digests(result: Any) -> list[_Digest]:
    found = []
    for leaf in private.tree_leaves(result):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            tensor = as_real(leaf)
            values = tensor.double().flatten().nan_to_num(1.0, 2.0, 3.0)
            weights = torch.randn(len(values), dtype=values.dtype, generator=torch.Generator().manual_seed(0))
            share = 1e-5 + 4 * torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 1e-12
            found.append(_Digest(tensor.shape, float(values @ weights), share * float(values.norm())))
    return found


class _Recording(TorchFunctionMode):
    """The results of a model's calls, by op, place, and how often that pair has come before."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module, self.counts = module, collections.Counter[tuple[str, Place]]()
        self.results: dict[tuple[str, Place, int], list[_Digest]] = {}
        self.nodes: Iterator[torch.fx.Node] = iter(
            module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ()
        )

    def _place(self, func: Any) -> Place:
        # An ExportedProgram runs as a graph, whose nodes remember the lines.
        if isinstance(func, private.OpOverload) and (node := next((n for n in self.nodes if n.target is func), None)):
            return places.of_node(node)
        stack = traceback.walk_stack(sys._getframe())
        inside = itertools.takewhile(lambda entry: entry[0].f_code is not eager.run.__code__, stack)
        return places.of_stack(list(inside)[::-1], self.module)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if digests := _digests(result):
            name = places.op_name(func).strip("_")
            key = f"aten::{name}" if name.isidentifier() and hasattr(torch.ops.aten, name) else name, self._place(func)
            self.counts[key] += 1
            self.results[(*key, self.counts[key])] = digests
        return result


def _followed(module: torch.nn.Module, replay: Replay, call: Call) -> dict[tuple[str, Place, int], bool]:
    """For each call of the model, whether the trace computes its result too."""
    traced: dict[torch.Size, list[float]] = collections.defaultdict(list)
    values = replay.start(call.cloned())
    digests = _digests(list(values.values()))
    with contextlib.suppress(ReplayError):
        for i, node in enumerate(replay.nodes):
            values[node] = replay.compute(node, values)
            digests += _digests(values[node])
            replay.forget(values, i)
    for digest in digests:
        traced[digest.shape].append(digest.projection)
    eager.run(module, call, modes=[recording := _Recording(module)])
    return {
        key: all(
            any(abs(x - result.projection) <= result.tolerance for x in traced[result.shape]) for result in results
        )
        for key, results in recording.results.items()
    }


def departure(module: torch.nn.Module, replay: Replay, example: Call, call: Call) -> Step | None:
    before, after = _followed(module, replay, example), _followed(module, replay, call)
    for key, followed in after.items():
        if not followed and before.get(key, True):
            problem = "was traced for the example's size, and gives another result than eager at this one"
            absent = "is not in the file: the model's code reaches it at this size, and did not at the example's"
            return Step(key[0], key[1], math.inf, 0.0, problem if key in before else absent)
    problem = "is in the file, though the model's code does not reach it at this size"
    return next((Step(key[0], key[1], math.inf, 0.0, problem) for key in before if key not in after), None)
