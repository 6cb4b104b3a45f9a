"""Whether a traced graph is still the model at sizes which break one of torch's assumptions.

Both run on fake tensors, so nothing is computed and no value is made up. The model must make the calls that were
traced, with the numbers that the graph has for them, and no call may be worked out from a size that is untrue there.
"""

import collections
import enum
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from faithful_ops.frontend import private
from faithful_ops.frontend.forms import TraceableForms
from faithful_ops.frontend.guards.assumptions import is_on_data, own_formula, with_zero
from faithful_ops.frontend.guards.axes import Point, value_at
from faithful_ops.frontend.lowering.sizes import SYMBOLIC
from faithful_ops.frontend.options import Options
from faithful_ops.frontend.paths.log import CALL, Log
from faithful_ops.frontend.paths.path import Path, satisfies
from faithful_ops.frontend.paths.reruns import Departure, DryRun

aten = torch.ops.aten

Shapes = Mapping[Node, list[tuple[int | None, ...]]]
_ONLY_RESHAPE = (aten.view.default, aten._unsafe_view.default, aten.expand.default)
_COPIES = (aten.alias.default, aten.clone.default, torch.ops.prims.convert_element_type.default)
_FAILED = object()
"""Stands for the result of a node that raised, and of those that read it."""


class Outcome(enum.Enum):
    SAME = enum.auto()
    DIFFERENT = enum.auto()
    GRAPH_FAILS = enum.auto()
    MODEL_FAILS = enum.auto()
    """Or the sizes lead along another path."""


@dataclass(frozen=True)
class _Trial:
    outcome: Outcome
    shapes: Shapes = field(default_factory=dict)


def formula_of(size: Any) -> sympy.Basic:
    return with_zero(size.node.expr) if isinstance(size, SYMBOLIC) else sympy.Integer(size)


def _known(shape: Sequence[Any]) -> tuple[int | None, ...]:
    return tuple(n if isinstance(n, int) else None for n in shape)


def _fake_at(point: Point, traced: Any) -> Any:
    if isinstance(traced, torch.SymInt):
        return int(value_at(with_zero(own_formula(traced)), point))
    if not isinstance(traced, Tensor):
        return traced
    return torch.empty([_fake_at(point, n) for n in traced.shape], dtype=traced.dtype, device=traced.device)


class _Interpreter(torch.fx.Interpreter):
    """Runs a graph as a file would, to which strides mean nothing, and keeps each result's shape."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.shapes: dict[Node, list[tuple[int | None, ...]]] = {}
        self.was_refused = False
        """Whether a node got sizes that torch refuses, be they ones that a file takes or not."""

    def _reshaped(self, n: Node) -> Tensor:
        """Optimisers write -1 for a shape's only dynamic size, so a wrong one need not stop a file."""
        x, shape = self.fetch_args_kwargs_from_env(n)[0]
        are_free = [isinstance(size, Node) for size in cast(list[Any], n.args[1])]
        is_known = None not in _known((*shape, *x.shape))
        if is_known and sum(are_free) == 1 and -1 not in shape and math.prod(shape) != x.numel():
            shape = [-1 if is_free else size for size, is_free in zip(shape, are_free, strict=True)]
            self.was_refused = True
        return x.reshape(shape)

    def _expanded(self, n: Node) -> Tensor:
        """ONNX's Expand broadcasts both ways."""
        x, shape = self.fetch_args_kwargs_from_env(n)[0][:2]
        own = (1,) * (len(shape) - x.ndim) + tuple(x.shape)
        kept = [length if _known([size]) == (1,) else size for size, length in zip(shape, own, strict=True)]
        self.was_refused |= _known(kept) != _known(shape)
        return x.expand(kept)

    def _normalised(self, n: Node) -> Any:
        """ONNX's LayerNormalization is told only the number of axes."""
        (x, shape, *rest), named = self.fetch_args_kwargs_from_env(n)
        own = list(x.shape[-len(shape) :])
        self.was_refused |= _known(own) != _known(shape)
        return cast(Callable[..., Any], n.target)(x, own, *rest, **named)

    def _result(self, n: Node) -> Any:
        if n.target in (aten.view.default, aten._unsafe_view.default):
            return self._reshaped(n)
        if n.target in (aten.layer_norm.default, aten.native_layer_norm.default):
            return self._normalised(n)
        return self._expanded(n) if n.target is aten.expand.default else super().run_node(n)

    def run_node(self, n: Node) -> Any:
        """A file may get past a node that torch refuses, so the results that do not need that node still count."""
        if n.op != "output" and any(self.env[x] is _FAILED for x in n.all_input_nodes):
            return _FAILED
        try:
            result = self._result(n)
        except Exception:  # Whatever an op raises at sizes that it does not take.
            self.was_refused = True
            return _FAILED
        self.shapes[n] = [_known(getattr(x, "shape", ())) for x in private.tree_leaves(result)]
        return result

    def readings(self) -> Iterator[tuple[sympy.Basic, int]]:
        """Each symbol, with the size that the graph reads for it."""
        for node, value in self.env.items():
            if isinstance(value, int) and isinstance(size := node.meta.get("val"), torch.SymInt):
                is_used = any(x.op == "output" or x.meta.get("val") is not size for x in node.users)
                if is_used and (symbol := formula_of(size)).is_Symbol:
                    yield symbol, value


def _untrue(pairs: Sequence[tuple[Any, Any]], point: Point) -> set[sympy.Basic]:
    """The formulas in these traced shapes that do not give the true sizes beside them."""
    sizes = ((formula_of(x), n) for traced, true in pairs for x, n in zip(traced, true, strict=False))
    return {formula for formula, n in sizes if isinstance(n, int) and value_at(formula, point) not in (None, n)}


def _sizes_read(node: Node) -> set[sympy.Basic]:
    return {formula_of(size) for x in node.all_input_nodes if isinstance(size := x.meta.get("val"), SYMBOLIC)}


class Trials:
    def __init__(self, model: Any, log: Log | None, program: ExportedProgram, options: Options, paths: Sequence[Path]):
        """`paths` are those that give this graph."""
        self._model, self._program, self._options, self._paths = model, program, options, paths
        self._log = log if log is not None and log.is_whole else None
        self._trials: dict[frozenset[Any], _Trial] = {}
        self._model_at = functools.cache(self._run_model)

    def leads_here(self, point: Point) -> list[Path]:
        return [path for path in self._paths if satisfies(point, path.decisions)]

    def _run_model(self, sizes: frozenset[Any], path: Path) -> DryRun | None:
        """None if it raises."""
        assert self._log is not None
        run = DryRun(self._log, path.facts)
        try:
            with private.FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True):
                inputs = [_fake_at(dict(sizes), x) for x in self._log.inputs]
                with TraceableForms(self._options):
                    run.run(self._model, inputs)
        except Departure:
            run.has_departed = True
        except (Exception, SystemExit):  # Whatever the user's code raises at a size that it does not take.
            return None
        return run

    def _run_graph(self, point: Point) -> _Interpreter:
        interpreter = _Interpreter(self._program.graph_module)
        with private.FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()), torch.no_grad():
            ports = self._program.graph.find_nodes(op="placeholder")
            interpreter.run(*(_fake_at(point, node.meta.get("val")) for node in ports), enable_io_processing=False)
        return interpreter

    def _is_misled(self, position: int, nodes: Sequence[Node], run: DryRun, graph: _Interpreter, point: Point) -> bool:
        """Whether the nodes of one call may rest on a traced size of its arguments that is untrue."""
        pairs, results = run.shapes[position]
        if not (untrue := _untrue(pairs, point)):
            return False
        near = {x for node in nodes for x in (node, *node.all_input_nodes)}
        # A call's first nodes may have been merged with an earlier call's.
        near |= {y for x in near if getattr(x.target, "namespace", "") == "faithful_ops" for y in x.all_input_nodes}
        if near <= graph.shapes.keys():
            # torch leaves out a slice that it takes to be the whole.
            found = {shape for node in near for shape in graph.shapes[node]}
            wanted = [true for traced, true in pairs if _untrue([(traced, true)], point)] + [x.shape for x in results]
            if any(found.isdisjoint((_known(shape), (*_known(shape), 2), (*_known(shape), 1))) for shape in wanted):
                return True
        if any(formula.is_number for formula in untrue):
            steps = [
                node for node in nodes if node.target not in _COPIES and isinstance(node.target, private.OpOverload)
            ]
            return len(steps) > 1 and not all(torch.Tag.pointwise in node.target.tags for node in steps)  # type: ignore[union-attr]
        given = {formula_of(x) for x in run.log.calls[position].leaves if isinstance(x, SYMBOLIC)}
        read = {size for node in nodes if node.target not in _ONLY_RESHAPE for size in _sizes_read(node)}
        return any(size.free_symbols & formula.free_symbols for size in read - given for formula in untrue)

    def _differs(self, run: DryRun, graph: _Interpreter, point: Point) -> bool:
        readings = set(graph.readings())
        as_read = {**point, **dict(readings)}
        if run.has_departed or len(readings) > len(dict(readings)):
            return True
        if any(value_at(with_zero(formula), as_read) not in (None, sympy.sympify(n)) for formula, n in run.numbers):
            return True
        by_call = collections.defaultdict(list)
        for node in self._program.graph.nodes:
            if not isinstance(node.meta.get("val"), SYMBOLIC):
                by_call[node.meta.get("custom", {}).get(CALL)].append(node)
        if any(self._is_misled(k, nodes, run, graph, as_read) for k, nodes in by_call.items() if k in run.shapes):
            return True
        specs, outputs = self._program.graph_signature.output_specs, self._program.graph.output_node().args[0]
        nodes = [x for spec, x in zip(specs, outputs, strict=True) if spec.kind == OutputKind.USER_OUTPUT]
        for node, want in zip(nodes, run.returned, strict=False):
            got = graph.env.get(node) if isinstance(node, Node) else None
            if isinstance(got, Tensor) and isinstance(want, Tensor):
                sizes = zip(_known(got.shape), _known(want.shape), strict=False)
                is_alike = got.ndim == want.ndim and all(None in pair or pair[0] == pair[1] for pair in sizes)
                if not is_alike or node.meta["val"].dtype != want.dtype:
                    return True
        return False

    def _may_differ(self, graph: _Interpreter, point: Point) -> bool:
        """Without the model: whether some traced size is untrue, and may have been read."""
        nodes = [node for node in graph.shapes if node.op != "output" and "val" in node.meta]
        traced = (getattr(x, "shape", ()) for node in nodes for x in private.tree_leaves(node.meta["val"]))
        untrue = _untrue(list(zip(traced, (x for node in nodes for x in graph.shapes[node]), strict=False)), point)
        read = {symbol for node in nodes for size in _sizes_read(node) for symbol in size.free_symbols}
        return any(formula.is_number or formula.free_symbols & read for formula in untrue if not is_on_data(formula))

    @functools.cached_property
    def _model_repeats(self) -> bool:
        """Whether a second run is like the traced one. It is not if that has filled a cache outside the model."""
        assert self._log is not None
        sizes = (n for x in self._log.inputs for n in getattr(x, "shape", [x]) if isinstance(n, torch.SymInt))
        own = {with_zero(own_formula(n)): n.node.hint for n in sizes}
        runs = (self._model_at(frozenset(own.items()), path) for path in self.leads_here(own)[:1])
        return all(run is not None and not run.has_departed for run in runs)

    def _try(self, point: Point) -> _Trial:
        trials = [self._try_along(point, path) for path in self.leads_here(point)]
        worst_first = (Outcome.DIFFERENT, Outcome.GRAPH_FAILS, Outcome.SAME, Outcome.MODEL_FAILS)
        return min(trials, key=lambda trial: worst_first.index(trial.outcome), default=_Trial(Outcome.MODEL_FAILS))

    def _try_along(self, point: Point, path: Path) -> _Trial:
        run = None if self._log is None else self._model_at(frozenset(point.items()), path)
        is_telling = self._log is not None and ((run is not None and not run.has_departed) or self._model_repeats)
        if is_telling and run is None:
            return _Trial(Outcome.MODEL_FAILS)
        graph = self._run_graph(point)
        if self._differs(run, graph, point) if is_telling and run else self._may_differ(graph, point):
            return _Trial(Outcome.DIFFERENT, graph.shapes)
        return _Trial(Outcome.GRAPH_FAILS if graph.was_refused else Outcome.SAME, graph.shapes)

    def _trial(self, point: Point) -> _Trial:
        if (key := frozenset(point.items())) not in self._trials:
            self._trials[key] = self._try(point)
        return self._trials[key]

    def outcome(self, point: Point) -> Outcome:
        return self._trial(point).outcome

    def shapes(self, point: Point) -> Shapes:
        """The shapes of each node's results, as far as the graph gets."""
        return self._trial(point).shapes

    def differs(self, point: Point) -> bool:
        return self.outcome(point) is Outcome.DIFFERENT

    def forget(self) -> None:
        """To be called when the graph has been edited."""
        self._trials.clear()
