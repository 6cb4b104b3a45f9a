"""Axes that tracing took to be equal because they met in a broadcast, where one of them could also have been 1.

Elementwise nodes broadcast at run time whatever was traced. What goes wrong is a size that the graph reads from the
other axis, and a recorded shape that optimisers and runtimes rely on.
"""

import functools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node

from faithful_ops.frontend import private
from faithful_ops.frontend.guards.assumptions import Assumption, Kind, with_zero
from faithful_ops.frontend.guards.axes import FreeAxes, Point, holds, value_at
from faithful_ops.frontend.guards.trials import Outcome, Trials, formula_of
from faithful_ops.frontend.nodes import SIZE_NAMES

_SIZE = torch.ops.aten.sym_size.int


class Broadcasts:
    def __init__(self, graph: torch.fx.Graph, axes: FreeAxes, trials: Trials, names: Mapping[sympy.Symbol, str]):
        """`names` are the user's names for axes. Two of one name are equal by the user's own word."""
        self._graph, self._axes, self._trials, self._names = graph, axes, trials, names
        self._cases: dict[sympy.Basic, dict[tuple[sympy.Basic, Any], tuple[Point, str | None]]] = {}
        """By the size that the axes share in the graph: each way to broadcast, with sizes that show it."""

    @property
    def points(self) -> list[Point]:
        return [point for cases in self._cases.values() for point, _ in cases.values()]

    def _sharing(self, size: sympy.Basic) -> list[sympy.Symbol]:
        return [symbol for symbol, traced in self._axes.traced_as.items() if traced == size]

    def consider(self, assumption: Assumption, example: Point) -> None:
        example = dict(example)
        for equality in sorted(with_zero(assumption.formula).atoms(sympy.Eq), key=str):
            if any(side.is_number for side in equality.args) or not holds(equality, example):
                continue
            for side, symbol in ((half, x) for half in equality.args for x in sorted(half.free_symbols, key=str)):
                if (shared := self._axes.traced_as.get(symbol, sympy.S.One)).is_number:
                    continue
                # An axis that was cut or pooled on the way is 1 a little later than its input is.
                size = next((n for n in range(1, 5) if value_at(side, example | {symbol: n}) == 1), example[symbol])
                alike = [x for x in example if self._names.get(x, x) == self._names.get(symbol, symbol)]
                others = [x for x in self._sharing(shared) if x not in alike]
                ways = [(alike, size), *[(others, size)] * (len(others) > 1)]
                if assumption.kind is Kind.EQUAL:
                    ways.append((alike, example[symbol] + 1))
                for changed, new in ways:
                    point = example | dict.fromkeys(changed, new)
                    if point != example and not holds(equality, point):
                        case = sympy.And(*(sympy.Eq(x, new) for x in changed if new == size), sympy.Not(equality))
                        self._cases.setdefault(shared, {})[case, frozenset(point.items())] = point, assumption.line

    def _readings(self, members: Sequence[sympy.Symbol], like: Node) -> Iterator[Node]:
        """Other ways to get the shared size: from each axis alone, and then as the broadcast of them all."""

        def call(target: Any, *args: Any) -> Node:
            with self._graph.inserting_before(first):
                node = self._graph.call_function(target, args)
            node.meta.update(like.meta)
            return node

        def real(source: Node) -> Node:
            if not (traced := source.meta["val"]).is_complex():
                return source
            pair = call(torch.ops.aten.view_as_real.default, source)
            pair.meta["val"] = torch.view_as_real(traced)
            return pair

        first = next(node for node in self._graph.nodes if node.op != "placeholder")
        places = ((self._axes.in_graph[x], self._axes.in_file[x].number) for x in members)
        sizes = [source if axis is None else call(_SIZE, real(source), axis) for source, axis in places]
        yield from sizes
        largest, least = (functools.reduce(functools.partial(call, f), sizes) for f in (torch.sym_max, torch.sym_min))
        yield call(operator.mul, largest, call(torch.sym_min, least, 1))

    def _goes_wrong(self, point: Point) -> bool:
        return self._trials.outcome(point) in (Outcome.GRAPH_FAILS, Outcome.DIFFERENT)

    def _read_otherwise(self, shared: sympy.Basic, points: Sequence[Point]) -> None:
        """Tracing has forgotten which axis the model read. Keep a reading that is the model's, if any."""
        sizes = self._graph.find_nodes(op="call_function", target=_SIZE)
        reads = [x for x in sizes if isinstance(n := x.meta["val"], torch.SymInt) and with_zero(n.node.expr) == shared]
        before = {user: (user.args, user.kwargs) for read in reads for user in read.users}
        for reading in self._readings(self._sharing(shared), reads[0]) if before else ():
            for read in reads:
                read.replace_all_uses_with(reading)
            self._trials.forget()
            if not any(map(self._goes_wrong, points)):
                return
            for user, call in before.items():
                user.args, user.kwargs = call
        self._trials.forget()

    def guards(self) -> Iterator[tuple[sympy.Basic, str | None]]:
        """Read another axis where that helps, and give a condition for each broadcast that would still go wrong."""
        for shared, cases in self._cases.items():
            points = [point for point, _ in cases.values()]
            if any(map(self._goes_wrong, points)):
                self._read_otherwise(shared, points)
            for (case, _), (point, line) in cases.items():
                if self._trials.differs(point):
                    yield sympy.Or(*map(sympy.Not, sympy.And.make_args(case))), line


def rename_untrue_sizes(graph: torch.fx.Graph, trials: Trials, runs: Iterable[tuple[Point, Point]]) -> None:
    """Give new names to the sizes that some run shows not to follow their formulas.

    A run is the inputs' sizes, and the point at which to evaluate the formulas. Sizes that behave alike share a name.
    """
    seen = [(shapes, point) for sizes, point in runs if (shapes := trials.shapes(sizes))]
    names: dict[tuple[sympy.Basic, tuple[int | None, ...]], str] = {}
    expected = functools.cache(lambda formula, run: value_at(formula, seen[run][1]))
    for node in graph.nodes if seen else ():
        for item, tensor in enumerate(private.tree_leaves(node.meta.get("val"))):
            # A run may have stopped before this node, or have given it fewer results or axes.
            found = [next(iter(shapes.get(node, [])[item:]), ()) for shapes, _ in seen]
            for axis, size in enumerate(getattr(tensor, "shape", ())):
                formula = formula_of(size)
                departures = tuple(
                    shape[axis]
                    if len(shape) == tensor.ndim and expected(formula, run) not in (None, shape[axis])
                    else None
                    for run, shape in enumerate(found)
                )
                if any(n is not None for n in departures):
                    name = names.setdefault((formula, departures), f"size_{len(names)}")
                    node.meta.setdefault(SIZE_NAMES, {}).setdefault(item, {})[axis] = name
