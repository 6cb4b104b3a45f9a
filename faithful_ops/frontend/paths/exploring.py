"""Finding the paths through a model: each answer of each traced path is turned around in its turn."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from faithful_ops.frontend import private
from faithful_ops.frontend.guards.assumptions import (
    Assumption,
    Kind,
    Noted,
    Notes,
    is_model,
    noting_apart,
    vetting,
    with_zero,
)
from faithful_ops.frontend.guards.axes import FreeAxes, Point, holds
from faithful_ops.frontend.nodes import tensors_in
from faithful_ops.frontend.paths.example import SIZES, Example
from faithful_ops.frontend.paths.log import Log
from faithful_ops.frontend.paths.path import Decision, Path, sizes_for, statement_at
from faithful_ops.frontend.paths.recording import EndlessError, Recording
from faithful_ops.frontend.paths.reruns import Departure, Replay

MOST_PATHS = 256
"""Those that give a graph which has been traced already count too."""
MOST_GRAPHS = 32
MOST_NODES = 20_000
"""No further graph is traced once those so far have this many nodes."""


@dataclass(eq=False)
class Trace:
    program: ExportedProgram
    notes: Noted = field(default_factory=dict)
    log: Log | None = None
    marks: Mapping[str, Decision] = field(default_factory=dict)

    @functools.cached_property
    def weight(self) -> int:
        """Its nodes. One with divisions in its sizes counts once for each, since torch is slow over them."""

        def divisions(node: torch.fx.Node) -> int:
            shapes: list[Any] = [x.shape for x in tensors_in(node)]
            sizes = (n.node.expr for shape in shapes for n in shape if isinstance(n, torch.SymInt))
            return len({x for size in sizes for x in size.atoms(sympy.Function) if type(x).__name__ == "FloorDiv"})

        return sum(max(1, divisions(node)) for node in self.program.graph.nodes)


@dataclass(eq=False)
class Leaf:
    """Where a path ends: in a graph, or in an error."""

    path: Path
    trace: Trace | None
    message: str | None = None
    """That of the model's own error."""


Tracer = Callable[[Recording, Any], ExportedProgram]
"""Traces the model on these arguments and keyword arguments."""


def _own_message(error: BaseException) -> str | None:
    """None unless the model's code raised it, which `torch._check` and its kin do on its behalf."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    while frames and (
        frames[-1].f_globals.get("__name__") == "torch" and frames[-1].f_code.co_name.startswith(("_check", "_assert"))
    ):
        frames.pop()
    is_own = frames and is_model(frames[-1]) and not isinstance(error, EndlessError | TypeError | AttributeError)
    return " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")[:300] if is_own else None


def _fits(assumption: Assumption, point: Point) -> bool:
    """False if a trace that has made this assumption cannot serve these sizes."""
    formula, is_binding = with_zero(assumption.formula), assumption.kind in (Kind.BRANCH, Kind.NUMBER, Kind.FIXED)
    return not (is_binding and formula.free_symbols <= point.keys()) or holds(formula, point)


class _InVain(BaseException):
    """The model's own `except Exception` must not catch it."""


class _Turn:
    """The start of a path that leaves its parent at one answer."""

    def __init__(self, parent: Leaf, depth: int, axes: FreeAxes) -> None:
        *before, last = parent.path.decisions[: depth + 1]
        given = (*before, dataclasses.replace(last, answer=not last.answer))
        point = sizes_for(given, axes, parent.path.point or axes.example)
        self.parent, self.start = parent, Path(given, point)
        # A size that a condition names, such as 1, is likely to occur however far it is.
        sizes = {} if point is None or isinstance(given[-1].held, sympy.Eq) else point
        self.distance = sum(abs(math.log((n + 1) / (axes.example[symbol] + 1))) for symbol, n in sizes.items())


@dataclass
class Paths:
    """All that capture has found. The example's trace and leaf are the first."""

    model: Any
    inputs: Any
    dynamic_shapes: Any
    traces: list[Trace] = field(default_factory=list)
    leaves: list[Leaf] = field(default_factory=list)
    written: set[str] = field(default_factory=set)
    """The buffers that some path writes to."""
    code: str = ""
    """That of the example's graph, as it was handed out."""

    def only_first(self) -> "Paths":
        first = dataclasses.replace(self.traces[0], log=None)
        leaves = [Leaf(x.path, x.trace and first, x.message) for x in self.leaves if x.trace in (None, self.traces[0])]
        return dataclasses.replace(self, traces=[first], leaves=leaves)

    def conditions_of_first(self) -> list[sympy.Basic]:
        """What the sizes must meet for the example's graph to be the model, given the example's answers on data."""
        facts, atoms, ways = self.leaves[0].path.facts, collections.defaultdict[Any, Any](sympy.Dummy), []
        for own in (leaf.path.decisions for leaf in self.leaves if leaf.trace is self.traces[0]):
            if all(facts.get(x.formula) == x.answer for x in own if x.on_data):
                ways.append(
                    sympy.And(*(atoms[x.formula] if x.answer else ~atoms[x.formula] for x in own if not x.on_data))
                )
        whole = sympy.simplify_logic(sympy.Or(*ways), "cnf") if ways[1:] else ways[0]
        return list(sympy.And.make_args(whole.xreplace({atom: formula for formula, atom in atoms.items()})))

    def is_constant(self, decision: Decision) -> bool:
        return decision.sources is not None and decision.sources.isdisjoint({SIZES, *self.written})

    def __deepcopy__(self, _: Any) -> None:
        """A copy of the program that holds this is an ordinary one."""


class Explorer:
    def __init__(self, paths: Paths, notes: Notes, tracer: Tracer) -> None:
        model, inputs, self._paths = paths.model, paths.inputs, paths
        self._model, self._inputs, self._notes, self._tracer = model, inputs, notes, tracer
        self._example = Example(model, inputs)
        self._most_questions, self._fixes_counts = math.inf, False
        self.traces, self.leaves = paths.traces, paths.leaves

    def _traced(self, start: Path, inputs: Any) -> Leaf:
        recording = Recording(self._example, start, self._most_questions, self._fixes_counts)
        try:
            program = self._tracer(recording, inputs)
        except Exception as error:
            if not start.given:
                raise
            return Leaf(recording.path, None, _own_message(error))
        if not start.given:
            self._most_questions = 4 * recording.questions + 256
        self._paths.written |= recording.written
        notes = self._notes.setdefault(FreeAxes(program).shape_env, {})
        return Leaf(recording.path, Trace(program, notes, recording.log, recording.marks))

    def _replayed(self, start: Path, trace: Trace) -> Leaf | None:
        """The path's end, if it makes just the calls of this trace, or raises before it makes any other."""
        if trace.log is None or not trace.log.is_whole:
            return None
        sizes = FreeAxes(trace.program)
        fixed = sizes.with_equated(start.fixed_sizes())
        its_own = next(leaf.path.decisions for leaf in self.leaves if leaf.trace is trace) if fixed else ()
        path = Path(start.given, start.point, {x.formula.xreplace(fixed): x.answer for x in its_own})
        # Tracing has replaced some symbols since it met these conditions.
        now = {x.formula: x.formula.xreplace(sizes.traced_as) for x in start.given}
        path.facts = {now[x.formula]: x.answer for x in start.given} | path.facts
        with noting_apart(sizes.shape_env) as noted:
            try:
                Replay(trace.log, path, fixed).run(self._model, trace.log.inputs)
                leaf = Leaf(path, trace)
            except Departure:
                return None
            except (Exception, SystemExit) as error:
                leaf = Leaf(path, None, _own_message(error))
        own, traced = (
            {x.formula.xreplace(sizes.traced_as) for x in notes.values() if x.by_model}
            for notes in (noted, trace.notes)
        )
        last = next(x.formula for x in reversed(start.given) if not x.is_ours)
        was_turned = not path.asked.isdisjoint((last, now[last]))
        return leaf if was_turned and (leaf.message or (leaf.trace and own == traced)) else None

    def _traced_at_the_example(self, start: Path, point: Point) -> Leaf | None:
        """None as soon as the trace assumes of the example's sizes what is false at `point`."""

        def vet(assumption: Assumption) -> None:
            if not _fits(assumption, point):
                raise _InVain

        with contextlib.suppress(_InVain), vetting(vet):
            leaf = self._traced(start, self._inputs)
            return leaf if leaf.trace or leaf.message else None
        return None

    def _resized(self, axes: FreeAxes, point: Point) -> Any:
        leaves, nesting = private.tree_flatten(self._inputs)
        for symbol, places in axes.in_call.items():
            for position, axis in places:
                x, n = leaves[position], point[symbol]
                leaves[position] = n if axis is None else x.new_empty((*x.shape[:axis], n, *x.shape[axis + 1 :]))
        return private.tree_unflatten(leaves, nesting)

    def _replayed_on_any(self, start: Path, traces: Sequence[Trace], before: Point) -> Leaf | None:
        """At 0 or 1, as for an empty cache, a side often does by plain numbers what the other does by its formulas."""
        point, last, starts = start.point or {}, start.given[-1], [start]
        for symbol in sorted(last.formula.free_symbols & point.keys(), key=str):
            if point[symbol] != before[symbol] and (point[symbol] < 2 or isinstance(last.held, sympy.Eq)):
                fixing = Decision(sympy.Eq(symbol, point[symbol]), True, last.line, is_ours=True)
                starts.append(Path((*start.given, fixing), point))
        return next(filter(None, (self._replayed(path, trace) for path in starts[:2] for trace in traces)), None)

    def _traced_anew(self, start: Path, axes: FreeAxes) -> Leaf | None:
        nodes = sum(trace.weight for trace in self.traces)
        if start.point is None or start.given[-1].is_ours or len(self.traces) >= MOST_GRAPHS or nodes >= MOST_NODES:
            return None
        # Old torch makes a size of 0 a plain number, and then nothing would end a loop that doubles it.
        if start.point == axes.example or (torch.__version__ < "2.9" and 0 in start.point.values()):
            leaf = self._traced(start, self._inputs)
        else:
            # With the example's sizes in mind, the graphs come out most alike.
            leaf = self._traced_at_the_example(start, start.point) or self._traced(
                start, self._resized(axes, start.point)
            )
        return leaf if start.given[-1].formula in leaf.path.asked and (leaf.trace or leaf.message) else None

    def _follow(self, turn: _Turn, axes: FreeAxes, may_trace: bool) -> Leaf | None:
        parent, start = turn.parent, turn.start
        others = self.traces[:1] if start.given[-1].on_data else self.traces
        traces = list(dict.fromkeys(filter(None, [parent.trace, *others])))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            leaf = self._replayed_on_any(start, traces, parent.path.point or axes.example)
            leaf = leaf or (self._traced_anew(start, axes) if may_trace else None)
        if leaf and leaf.trace:
            marked = {decision.formula for decision in leaf.trace.marks.values()}
            if any(x.on_data and x.formula not in marked for x in leaf.path.decisions):
                return None
            self.traces += [leaf.trace] * (leaf.trace not in self.traces)
        return leaf

    def _with_more_than_one(self, first: Leaf) -> Leaf | None:
        """torch's shortcuts for a size of 1 can fix an axis that the user left free. A larger size avoids them."""
        assert first.trace is not None
        axes = FreeAxes(first.trace.program)
        ones = {x for x, n in axes.example.items() if n == 1}
        fixed = {x for x in ones if axes.traced_as[x].is_number}
        held = (with_zero(x.formula) for x in first.trace.notes.values() if not x.by_model)
        fixed |= {x for formula in held if isinstance(formula, sympy.Eq) for x in formula.free_symbols & ones}
        # Axes that are 1 together most likely have to be equal, as the batches of two inputs do.
        for grown in dict.fromkeys(map(frozenset, (ones, fixed))) if fixed else ():
            size = next(n for n in itertools.count(2) if n not in axes.example.values())
            inputs = self._resized(axes, axes.example | dict.fromkeys(grown, size))
            with contextlib.suppress(Exception), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                leaf = self._traced(Path(point=axes.example), inputs)
                assert leaf.trace is not None
                now = FreeAxes(leaf.trace.program).traced_as
                is_as_traced = all(holds(sympy.Eq(x, to), axes.example) for x, to in now.items())
                is_usable = all(_fits(x, axes.example) for x in leaf.trace.notes.values())
                if is_as_traced and is_usable and not all(now[x].is_number for x in fixed):
                    leaf.trace.program = private.copy_of(leaf.trace.program, example_inputs=self._inputs)
                    return leaf
        return None

    def start(self, fixes_counts: bool) -> ExportedProgram:
        """Trace the example's path. Its errors are the export's."""
        self._fixes_counts = fixes_counts
        first = self._traced(Path(), self._inputs)
        self.leaves[:] = [first := self._with_more_than_one(first) or first]
        assert first.trace is not None
        self.traces[:] = [first.trace]
        return first.trace.program

    def explore(self) -> None:
        """Paths come in the order of how many answers differ from the example's. New graphs come nearest first."""
        axes, tries = FreeAxes(self.traces[0].program), 1
        waiting = collections.deque((self.leaves[0], depth) for depth in range(len(self.leaves[0].path.decisions)))
        constant: list[tuple[Leaf, int]] = []
        put_off: list[_Turn] = []
        while (has_next := waiting and tries < MOST_PATHS) or put_off:
            if has_next:
                parent, depth = waiting.popleft()
                decision = parent.path.decisions[depth]
                if self._paths.is_constant(decision):
                    constant.append((parent, depth))
                    continue
                if decision.is_count or statement_at(decision.line) == "while":
                    continue
                turn, tries = _Turn(parent, depth, axes), tries + 1
            else:
                put_off.remove(turn := min(put_off, key=lambda x: x.distance))
            may_trace = not (has_next and turn.distance)
            if leaf := self._follow(turn, axes, may_trace):
                self.leaves.append(leaf)
                waiting += ((leaf, later) for later in range(len(turn.start.given), len(leaf.path.decisions)))
                # This path may write to a buffer that was taken for a constant.
                waiting, constant = waiting + collections.deque(constant), []
            elif not may_trace:
                put_off.append(turn)
