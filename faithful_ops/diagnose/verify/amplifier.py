"""Naming the op that makes PyTorch's own rounding noise as large as the signal."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from faithful_ops.diagnose import eager, places
from faithful_ops.diagnose.calls import Call, as_real
from faithful_ops.diagnose.report.records import Step
from faithful_ops.diagnose.verify.replay import Replay, is_tensor, producer
from faithful_ops.frontend import private


def _ancestors(nodes: Iterable[Node]) -> set[Node]:
    found, todo = set(), list(nodes)
    while todo:
        if (node := todo.pop()) not in found:
            found.add(node)
            todo += node.all_input_nodes
    return found


def _noise(own: Any, exact: Any) -> float:
    """The root mean square of the error, as a share of the value's. One stray value does not decide it."""
    own, exact = (as_real(x).double().nan_to_num(0.0, 0.0, 0.0) for x in (own, exact))
    if own.shape != exact.shape:
        return 1.0
    return float((own - exact).norm() / max(exact.norm(), own.norm()).clamp_min(1e-300))


def _exact_input(tensor: torch.Tensor) -> torch.Tensor:
    """float64 has no wider type, so there the noise is what one more rounding does."""
    return eager.jitter(0, 1)(tensor) if tensor.dtype.to_real() == torch.float64 else eager.widened(tensor)


def amplifier(replay: Replay, call: Call, outputs: Iterable[int]) -> Step | None:
    """Of the ops that lead to these outputs, the one whose result has the most noise for that in its inputs."""
    relevant = _ancestors(replay.outputs[i] for i in outputs)
    own = replay.start(call)
    exact = {node: private.tree_map_only(torch.Tensor, _exact_input, value) for node, value in own.items()}
    noise: dict[Node, float] = {}
    found: list[tuple[float, Step]] = []
    for i, node in enumerate(replay.nodes):
        own[node], exact[node] = replay.compute(node, own), replay.compute(node, exact, exactly=True)
        noise[node] = before = max((noise.get(source, 0.0) for source in node.all_input_nodes), default=0.0)
        if is_tensor(node) and node in relevant:
            noise[node] = after = _noise(own[node], exact[node])
            dtype = as_real(own[node]).dtype
            before = max(before, torch.finfo(dtype if dtype.is_floating_point else torch.float32).eps / 4)
            problem = f"raises PyTorch's own noise from {before:.1g} to {after:.1g} of the signal"
            step = Step(places.op_name(producer(node).target), places.of_node(producer(node)), 0.0, after, problem)
            found.append((after / before, step))
        replay.forget(own, i)
        replay.forget(exact, i)
    # A gain early on, while the noise is still slight, matters only if no op makes it large in one step.
    large = [entry for entry in found if entry[1].noise > 1e-3 and entry[0] > 10]
    return max(large or found, key=lambda entry: entry[0])[1] if found else None
