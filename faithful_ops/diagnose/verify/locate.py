"""Finding the first op at fault: each op of the file gets eager's own inputs, so no error is inherited."""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from torch.fx import Node

from faithful_ops.diagnose import places
from faithful_ops.diagnose.calls import Call, as_real, file_inputs
from faithful_ops.diagnose.progress import Show
from faithful_ops.diagnose.report.records import Run, Step
from faithful_ops.diagnose.runtime import Runner
from faithful_ops.diagnose.saved.replay import SOME_VALUES
from faithful_ops.diagnose.verify import measure
from faithful_ops.diagnose.verify.replay import Replay, ReplayError, Values, is_tensor, producer
from faithful_ops.diagnose.verify.segments import Cutter, Segment
from faithful_ops.diagnose.verify.vectors import Factors
from faithful_ops.onnx.graph import TORCH_HALF_TYPES

# Where the outputs passed, an op is a fault only on firm evidence: this many times the noise in this many values,
# or this share of misrounded values. An error of _GROSS of its largest value needs no more than to reach an output.
_FIRM, _ENOUGH_VALUES, _MISROUNDED, _GROSS = 40.0, 64, 0.02, 1e-3
_MOST_TRIALS = 16
_WINDOW = 8


class CannotLocateError(Exception):
    pass


@dataclass(frozen=True)
class _Piece:
    """One value of the file, with what computes it on both sides."""

    segment: Segment
    nodes: list[Node]


@dataclass(frozen=True)
class _Trial:
    step: Step
    got: torch.Tensor | None


def _working(nodes: list[Node]) -> list[Node]:
    """The ops of a piece that compute. Views and copies leave no node in the file, only their name."""

    def hands_on(op: Any) -> bool:
        return getattr(op, "is_view", False) or op is torch.ops.aten.clone.default

    return [node for node in nodes if is_tensor(node) and not hands_on(producer(node).target)] or nodes[-1:]


def _step(node: Node, error: float, noise: float, problem: str | None) -> Step:
    node = producer(node)
    return Step(places.op_name(node.target), places.of_node(node), error, noise, problem)


def _is_comparable(node: Node) -> bool:
    """CPU eager leaves some of embedding_bag's other results unfilled, and `empty` holds anything."""
    name = places.op_name(producer(node).target)
    other_result = node.target is operator.getitem and node.args[1] != 0
    return is_tensor(node) and "empty" not in name and not (other_result and "embedding_bag" in name)


def _is_free(node: Node, values: Values) -> bool:
    """Whether a value is the vectors of an `eigh` or an `svd`."""
    call = producer(node)
    factors = None if call is node else Factors.of(call.target, values[call])
    return factors is not None and values[node] is not factors.values


class Locator:
    """`run` is the one to explain, and `holds` says whether a list of outputs is beyond suspicion.

    `baseline` has the outputs of the replay.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        replay: Replay,
        call: Call,
        run: Run,
        holds: Callable[[list[torch.Tensor]], bool],
        baseline: list[torch.Tensor],
    ) -> None:
        self.cutter, self.replay, self.call, self.run, self.holds = Cutter(model), replay, call, run, holds
        self.baseline = baseline
        self.sides: dict[Node, list[torch.Tensor | None]] = {}
        """The left and right vectors that each `eigh` or `svd` of the file has given."""
        graph = model.graph
        fed = [node for node in replay.inputs if isinstance(node.meta.get("val"), torch.Tensor | torch.SymInt)]
        self.names = {
            node: name
            for node in replay.nodes
            if _is_comparable(node) and (name := self.cutter.value_for(node.name, node.meta["val"]))
        }
        ops = [node for node in replay.nodes if is_tensor(node) and node in replay.varying]
        inputs = [spec.name for spec in file_inputs(graph)]
        if len(fed) != len(inputs) or len(replay.outputs) != len(graph.output) or 4 * len(self.names) < len(ops) - 4:
            raise CannotLocateError("the file's values do not have the names that the dynamo exporter gives them")
        for node, spec in zip(replay.outputs, graph.output, strict=True):
            if node in replay.position and _is_comparable(node):
                self.names.setdefault(node, spec.name)
        by_name = {node.name: node for node in fed}
        self.fed = by_name if set(by_name) == set(inputs) else dict(zip(inputs, fed, strict=True))
        # Constants are never fed: the runtime treats them differently, and the file's own may be the fault.
        self.fed |= {name: node for node, name in reversed(self.names.items()) if node in replay.varying}

    def _piece(self, target: Node, window: int) -> _Piece:
        replay = self.replay
        first = replay.position[target] - window

        def is_fed(name: str) -> bool:
            return name in self.fed and replay.position.get(self.fed[name], -math.inf) < first

        def is_inside(node: Node) -> bool:
            if node not in replay.position or isinstance(node.meta.get("val"), torch.SymInt | int):
                return False
            if node in self.names:
                return node in replay.varying and replay.position[node] >= first
            return node in replay.varying or (node is producer(target))

        nodes, todo = {target}, [target]
        while todo:
            new = {node for node in todo.pop().all_input_nodes if is_inside(node)} - nodes
            nodes |= new
            todo += new
        segment = self.cutter.segment(self.names[target], is_fed)
        needed = [source for node in nodes for source in node.all_input_nodes]
        replay.keep([*needed, *(self.fed[name] for name in segment.inputs)], replay.position[target])
        return _Piece(segment, sorted(nodes, key=replay.position.__getitem__))

    def _left_out(self, piece: _Piece, values: Values, got: torch.Tensor, error: float) -> Node | None:
        """The op whose absence explains the file's result: an optimiser may have deleted it."""
        for node in piece.nodes[-2 * _WINDOW :]:
            for source in node.all_input_nodes:
                if not (is_tensor(node) and is_tensor(source)) or values[source].shape != values[node].shape:
                    continue
                with contextlib.suppress(ReplayError):
                    result = as_real(self.replay.without(node, source, piece.nodes, values))
                    if measure.distance(got, result) < min(error, 1.0) / 10:
                        return node
        return None

    def _problem(self, got: torch.Tensor, want: torch.Tensor, exact: torch.Tensor) -> str | None:
        if got.shape != want.shape:
            return f"gives shape {list(got.shape)}, where eager gives {list(want.shape)}"
        excess = measure.Noise(want, exact).excess(got)
        firm = excess > _FIRM and (got.numel() >= _ENOUGH_VALUES or measure.distance(got, want) > _GROSS)
        # Where the outputs came within half of the limit, an op with enough values is held to that limit itself.
        nearly_failed = any((output.excess or 0) > measure.ALLOWED / 2 for output in self.run.outputs)
        is_held = not self.run.ok or (nearly_failed and got.numel() >= SOME_VALUES)
        if firm or (excess > measure.ALLOWED and is_held):
            errors = measure.errors(got, want)
            if errors.nan_mismatches or errors.inf_mismatches:
                return "has NaN or infinity in other places than eager"
            if not want.is_floating_point():
                return f"differs from eager in {errors.differing:.1%} of its values"
            return f"has an error of {errors.max_abs:.2g}, {excess:.3g} times PyTorch's own"
        if want.dtype in TORCH_HALF_TYPES:
            share = measure.misrounded(got, exact, [want])
            if share > _MISROUNDED + 2 * measure.misrounded(want, exact):
                return f"is off by more than one rounding in {share:.0%} of its values"
        return None

    def _try_vectors(self, node: Node, values: Values, got: torch.Tensor) -> _Trial | None:
        """Eigenvectors and singular vectors need not be eager's. They must be orthonormal, and belong to the values."""
        call = producer(node)
        factors = Factors.of(call.target, values[call])
        assert factors is not None
        is_right = values[node] is not factors.left
        sides, errors = self.sides.setdefault(call, [None, None]), []
        # The file may have the value only as its transpose.
        for form in factors.forms(got, factors.right if is_right else factors.left, as_rows=is_right):
            sides[is_right] = form
            errors.append((float(factors.error(*sides).max()), form))
        if not errors:
            return None
        error, sides[is_right] = min(errors, key=lambda pair: pair[0])
        problem = f"gives vectors that are not orthonormal, or do not give back the matrix, by {error:.2g}"
        return _Trial(
            _step(node, error, factors.allowed / measure.ALLOWED, problem if error > factors.allowed else None), got
        )

    def _try(self, piece: _Piece, values: Values) -> _Trial | None:
        *others, target = _working(piece.nodes)
        inputs, want = (
            [as_real(values[self.fed[name]]) for name in piece.segment.inputs],
            as_real(values[piece.nodes[-1]]),
        )
        try:
            model = self.cutter.as_model(piece.segment, inputs)
            config = {"session.intra_op.allow_spinning": "0"}
            (got,) = Runner(model, self.run.provider, optimize=self.run.optimized, arena=False, config=config)(inputs)
        except Exception as error:
            # If the whole file ran, it is the cut that failed.
            failed = _step(target, math.inf, 0.0, f"does not run: {places.summary(error)}")
            return _Trial(failed, None) if self.run.error else None
        got = got.to(want.dtype)
        if free := [node for node in piece.nodes if _is_free(node, values)]:
            # What is computed from such vectors within the piece cannot be compared.
            return self._try_vectors(target, values, got) if free == [target] else None
        exact = as_real(self.replay.in_float64(piece.nodes, values))
        exact = exact if exact.shape == want.shape else want
        noise = measure.distance(want, exact)
        if measure.identical(got, want):
            return _Trial(_step(target, 0.0, noise, None), got)
        distance, problem = measure.distance(got, want), self._problem(got, want, exact)
        if problem and (missing := self._left_out(piece, values, got, distance)):
            target, problem = missing, f"has no effect in the file, so the result {problem}"
        elif problem and others:
            names = ", ".join(places.op_name(producer(node).target) for node in others[-3:])
            problem = f"{problem} (run together with {'..., ' * (len(others) > 3)}{names})"
        return _Trial(_step(target, distance, noise, problem), got)

    def _explains(self, node: Node, trial: _Trial, values: Values) -> bool:
        """Whether this op's error alone, carried on by eager, shows in the outputs."""
        own, got = values[node], trial.got
        if got is None or got.shape != as_real(own).shape:
            return True
        if self.run.error:
            return False
        got = torch.view_as_complex(got) if own.is_complex() else got
        try:
            # With eager's strides, which the views after it rely on.
            changed = {**values, node: torch.empty_like(own).copy_(got)}
            outputs = [as_real(x) for x in self.replay.finish(changed, self.replay.position[node] + 1)]
        except ReplayError:
            return True
        if self.run.ok and (got.dtype in TORCH_HALF_TYPES or trial.step.error > _GROSS):
            return not all(map(measure.identical, outputs, self.baseline))
        return not self.holds(outputs)

    def _walk(self, window: int, show: Show) -> Iterator[tuple[Node, _Trial, Values]]:
        pieces = {node: self._piece(node, window) for node in self.names}
        values = self.replay.start(self.call)
        for i, node in enumerate(self.replay.nodes):
            show("Running each op alone", i, len(self.replay.nodes))
            values[node] = self.replay.compute(node, values)
            if node in pieces and (trial := self._try(pieces[node], values)):
                yield node, trial, values
            self.replay.forget(values, i)

    def locate(self, show: Show) -> tuple[Step | None, list[Step]]:
        fault, steps, trials = None, [], 0
        for node, trial, values in self._walk(0, show):
            steps.append(trial.step)
            if trial.step.problem and fault is None and (trials < _MOST_TRIALS or trial.got is None):
                trials += 1
                fault = trial.step if self._explains(node, trial, values) else None
        if fault is not None or self.run.ok:
            return fault, steps
        if suspects := [step for step in steps if step.problem]:
            return max(suspects, key=lambda step: step.error), steps
        # The runtime may go wrong only when it joins several ops.
        for node, trial, values in self._walk(_WINDOW, show):
            if trial.step.problem and self._explains(node, trial, values):
                return trial.step, steps
        return None, steps
