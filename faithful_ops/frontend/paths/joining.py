"""From the paths' lowered graphs to one body and its guards, by merging along the tree of decisions."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument

from faithful_ops.frontend.guards.axes import FreeAxes
from faithful_ops.frontend.paths.exploring import Leaf, Paths, Trace
from faithful_ops.frontend.paths.merging import Merge
from faithful_ops.frontend.paths.path import Decision, implied, statement_at
from faithful_ops.frontend.paths.steps import Body, Form, Reader, Step, mark
from faithful_ops.onnx import branches
from faithful_ops.onnx.guards import Reason, needs, text_with_names

Guards = dict[sympy.Basic, Reason]
_MOST_NESTED = 20
"""Protobuf reads 100 levels, an If takes three, and kernels have Ifs of their own."""


@dataclass
class Joined:
    body: Body | None
    """None if all paths have one graph, and that needs no edit."""
    guards: Guards
    constants: str
    """The model's results that are plain Python values."""
    checked: dict[Decision, Reason] = field(default_factory=dict)
    """The decisions whose other side fails the run, inside the graph."""
    branches: dict[Decision, None] = field(default_factory=dict)


class Joiner:
    def __init__(
        self, paths: Paths, lowered: Mapping[Trace, tuple[ExportedProgram, Guards]], reader: Reader | None
    ) -> None:
        self._paths, self._lowered, self._reader = paths, lowered, reader
        self._axes = FreeAxes(paths.traces[0].program)

    def _of_leaf(self, leaf: Leaf) -> Joined | None:
        if leaf.trace is None or leaf.trace not in self._lowered:
            return None
        program, guards = self._lowered[leaf.trace]
        constants = [x.arg.value for x in program.graph_signature.output_specs if isinstance(x.arg, ConstantArgument)]
        body = self._reader.body(program, leaf.trace.marks) if self._reader else None
        return Joined(body, dict(guards), repr(constants))

    def _sizes_step(self, formula: sympy.Basic) -> Step:
        assert self._reader is not None
        symbols = sorted(formula.free_symbols, key=str)
        inputs = [(self._reader.ports["input", self._axes.in_graph[x].name][0], 0) for x in symbols]
        write = functools.partial(branches.on_sizes, formula, {x: self._axes.in_file[x].number for x in symbols})
        return Step(("sizes", formula), inputs, [Form(torch.empty((), dtype=torch.bool, device="meta"))], write=write)

    def _text(self, decision: Decision) -> str:
        if decision.on_data:
            return (
                "the example's number from its data" if decision.is_count else f"its condition to be {decision.answer}"
            )
        return text_with_names(
            decision.held, {x: (y.name, self._axes.in_file[x].number) for x, y in self._axes.in_graph.items()}
        )

    def _only(self, decisions: Sequence[Decision], kept: Joined, reason: Reason) -> Joined:
        """The run fails on the other side of the last decision."""
        *earlier, decision = decisions
        facts = {x.formula: x.answer for x in earlier}
        if decision.is_ours and implied(decision.formula, facts):
            return kept
        if not (decision.on_data or any(x.on_data for x in earlier)):
            kept.guards = {decision.held: reason} | kept.guards
            return kept
        assert kept.body is not None
        if not decision.on_data:
            test = self._sizes_step(decision.formula)
            kept.body.steps[:0] = [test, Step(mark(decision.formula), [(test, 0)], is_check=True, line=decision.line)]
        is_constant, rule = self._paths.is_constant(decision), needs(self._text(decision), reason)
        for step in (x for outer in kept.body.steps for x in outer.inside() if x.what == mark(decision.formula)):
            step.what, step.is_check = (rule, decision.answer), not is_constant
            step.write = functools.partial(branches.check, expected=decision.answer, rule=rule)
        kept.body.prune()
        kept.checked |= {} if is_constant else {decision: reason}
        return kept

    def _both(self, decision: Decision, first: Joined, second: Joined) -> Joined | None:
        """None if the sides give results of different kinds, or disagree on the condition itself."""
        body, found = None, first.branches | second.branches
        if self._reader and first.body and second.body:
            merge = Merge(self._reader, first.body, second.body)
            is_too_deep = max(first.body.depth(), second.body.depth()) >= _MOST_NESTED
            if is_too_deep or first.constants != second.constants or not merge.can_join_results():
                return None
            sizes = None if decision.on_data else self._sizes_step(decision.formula)
            if (start := ([sizes], (sizes, 0)) if sizes else merge.up_to(mark(decision.formula))) is None:
                return None
            body = merge.body(*start, decision.answer, decision.line)
            if any(step.sides and step.inputs == [start[1]] for step in body.steps):
                found = {replace(decision, answer=True): None} | found
        guards = {formula: reason for formula, reason in first.guards.items() if formula in second.guards}
        for side, held in ((first, decision.held), (second, sympy.Not(decision.held))):
            # What comes before a condition on data was traced with both sides' assumptions.
            own = (formula for formula in side.guards if formula not in first.guards or formula not in second.guards)
            guards |= {x if decision.on_data else sympy.Or(sympy.Not(held), x): side.guards[x] for x in own}
        guards.pop(sympy.true, None)
        return Joined(body, guards, first.constants, first.checked | second.checked, found)

    def joined(self, leaves: Sequence[Leaf], depth: int = 0) -> Joined | None:
        """The leaves agree in their first `depth` decisions. None if none of them has a graph."""
        decisions, fork = leaves[0].path.decisions, depth
        # A long loop is one path, and must not need recursion.
        while fork < len(decisions) and len({leaf.path.decisions[fork].answer for leaf in leaves}) == 1:
            fork += 1
        if (result := self._forked(leaves, fork) if fork < len(decisions) else self._of_leaf(leaves[0])) is None:
            return None
        for k in reversed(range(depth, fork)):
            reason = Reason(decisions[k].line, is_limit=statement_at(decisions[k].line) != "assert")
            result = self._only(decisions[: k + 1], result, reason)
        return result

    def _forked(self, leaves: Sequence[Leaf], depth: int) -> Joined | None:
        decision = leaves[0].path.decisions[depth]
        own, other = (
            [x for x in leaves if x.path.decisions[depth].answer == y] for y in (decision.answer, not decision.answer)
        )
        first, second = self.joined(own, depth + 1), self.joined(other, depth + 1)
        if first and second and (both := self._both(decision, first, second)):
            return both
        if not (kept := first or second):
            return None
        own, other = (own, other) if first else (other, own)
        message = other[0].message if all(leaf.trace is None for leaf in other) else None
        return self._only(own[0].path.decisions[: depth + 1], kept, Reason(decision.line, message, message is None))
