"""One body from those of a condition's two sides.

Their steps are lined up as `diff` lines up text. A step that both have is kept once. Each stretch in which they differ
becomes a choice, which gives the later steps what they read from it. Any alignment would be right, since a value is
only ever replaced by one that equals it on the side that runs. A good one makes the choices small.
"""

import collections
import difflib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from faithful_ops.frontend.paths.steps import Body, Form, Reader, Step, Value, form_of


@dataclass
class _Gap:
    sides: tuple[list[Step], list[Step]]
    shared: tuple[Step, Step] | None
    """The step after it, as each side has it. Most gaps are empty."""
    choice: Step = field(default_factory=lambda: Step("choice"))
    results: dict[tuple[Value | None, Value | None], int] = field(default_factory=dict)


def _place(step: Step) -> Hashable:
    """Where the model's code made it, and the weights that it reads, which a choice would have to copy."""
    meta = step.node.meta if step.node else {}
    weights = tuple(source.what for source, _ in step.reads() if source.is_weight)
    return step.line, meta.get("stack_trace"), tuple(meta.get("nn_module_stack") or ())[-1:], weights


class Merge:
    def __init__(self, reader: Reader, first: Body, second: Body) -> None:
        """It keeps the steps of `first`, and uses both bodies up."""
        self._reader, self._bodies = reader, (first, second)
        self._same: dict[Step, Step] = {}
        """For each step of the second body that is kept once, the first body's."""
        self._gap_of: dict[Step, int] = {}
        """The first gap in which a step's results can be read."""
        self._one_sided: set[Step] = set()
        self._gaps: list[_Gap] = []

    def _twins(self, first: Sequence[Step], second: Sequence[Step]) -> dict[Step, Step]:
        """The steps of `second` that compute just what one of `first` does, from whichever line."""
        waiting: dict[Hashable, collections.deque[Step]] = collections.defaultdict(collections.deque)
        found = dict(self._same)
        for step in first:
            waiting[(step.signature(), *step.reads())].append(step)
        for step in second:
            if queue := waiting.get((step.signature(), *((found.get(x, x), k) for x, k in step.reads()))):
                found[step] = queue.popleft()
        return {step: found[step] for step in second if step in found}

    def _share(self, kept: Step, other: Step) -> None:
        self._same[other] = kept
        for mine, theirs in zip(kept.inside(), other.inside(), strict=True):
            mine.forms = list(map(self._reader.either, mine.forms, theirs.forms))
            mine.in_example |= theirs.in_example

    def can_join_results(self) -> bool:
        first, second = ([x and (form_of(x).dtype, len(form_of(x).sizes)) for x in y.results] for y in self._bodies)
        return first == second

    def up_to(self, what: Hashable) -> tuple[list[Step], Value] | None:
        """Take the steps before a mark, which eager runs on both sides, and its condition. None if they disagree."""
        ends = [k for body in self._bodies for k, step in enumerate(body.steps) if step.what == what]
        if len(ends) != 2 or not all(any(step.what == what for step in body.steps) for body in self._bodies):
            return None
        first, second = (body.steps[:end] for body, end in zip(self._bodies, ends, strict=True))
        test, other = (body.steps[end].inputs[0] for body, end in zip(self._bodies, ends, strict=True))
        twins = self._twins(first, second)
        if (twins.get(other[0], other[0]), other[1]) != test:
            return None
        for step, twin in twins.items():
            self._share(twin, step)
        second = [step for step in second if step not in twins]
        for values, k in (slot for step in second for slot in step.slots()):
            values[k] = self._mine(values[k])
        # torch puts a check as early as it can, even if only one side makes it.
        shared = set(twins.values())
        for body, end, before in zip(self._bodies, ends, (first, second), strict=True):
            checks = [x for x in before if x.is_check and x not in shared]
            body.steps = checks + body.steps[end + 1 :]
        return [x for x in (*first, *second) if x in shared or not x.is_check], test

    def _mine(self, value: Value) -> Value:
        return self._same.get(value[0], value[0]), value[1]

    def _align(self) -> None:
        first, second = (body.steps for body in self._bodies)
        twins = self._twins(first, second)
        if len(twins) == len(first) == len(second):
            other_of = {twin: step for step, twin in twins.items()}
            self._gaps = [*(_Gap(([], []), (step, other_of[step])) for step in first), _Gap(([], []), None)]
            return
        identical = twins | {step: step for step in twins.values()}
        keys = [[identical.get(x) or (x.signature(), _place(x)) for x in steps] for steps in (first, second)]
        i = j = 0
        for a, b, count in difflib.SequenceMatcher(None, keys[0], keys[1], autojunk=False).get_matching_blocks():
            shared: list[Any] = [*zip(first[a : a + count], second[b : b + count], strict=True)] or [None]
            self._gaps += [_Gap((first[i:a], second[j:b]), shared[0]), *(_Gap(([], []), x) for x in shared[1:])]
            i, j = a + count, b + count

    def _result(self, gap: int, first: Value | None, second: Value | None) -> Value:
        """A result of this gap's choice. One that only a side has is zeros on the other, of no known sizes."""
        results, choice = self._gaps[gap].results, self._gaps[gap].choice
        if (first, second) not in results:
            results[first, second] = len(results)
            forms = [form_of(x) for x in (first, second) if x]
            absent = Form(None, tuple(n if isinstance(n, int) else f"absent_{gap}" for n in forms[0].sizes))
            choice.forms.append(self._reader.either(*(*forms, absent)[:2]))
        return choice, results[first, second]

    def _within(self, gap: int, side: int, value: Value) -> Value:
        """How a side's value is read in a gap."""
        if value[0] not in self._one_sided:
            return self._mine(value)
        if (own := self._gap_of[value[0]]) == gap:
            return value
        alike = (x for x in self._gaps[own].results if x[side] == value and len({form_of(y).kind for y in x if y}) == 1)
        return self._result(own, *next(alike, (None, value) if side else (value, None)))

    def _either(self, first: Value, second: Value) -> Value:
        if first == (second := self._mine(second)):
            return first
        return self._result(max(self._gap_of.get(x[0], 0) for x in (first, second)), first, second)

    def body(self, before: list[Step], test: Value, first_if: bool, line: str | None) -> Body:
        """`first_if` is the value of the test for which the first body runs."""
        self._align()
        for number, gap in enumerate(self._gaps):
            self._one_sided.update(*gap.sides)
            self._gap_of.update({step: number for steps in gap.sides for step in steps})
            if gap.shared:
                kept, other = gap.shared
                for (values, k), theirs in zip(kept.slots(), other.reads(), strict=True):
                    values[k] = self._either(values[k], theirs)
                self._share(kept, other)
                self._gap_of[kept] = number + 1
        results = [x and self._either(x, y) for x, y in zip(*(body.results for body in self._bodies), strict=True)]
        steps: list[Step] = []
        # From the end, since a later choice can ask an earlier one for a further result.
        for number, gap in reversed(list(enumerate(self._gaps))):
            sides = []
            for side, own in enumerate(gap.sides):
                for values, k in [slot for step in own for slot in step.slots()]:
                    values[k] = self._within(number, side, values[k])
                given: list[Any] = [pair[side] for pair in gap.results]
                sides.append(Body(own, [x and self._within(number, side, x) for x in given]))
            gap.choice.inputs, gap.choice.sides, gap.choice.line = [test], sides if first_if else sides[::-1], line
            steps += [*(gap.shared or ())[:1], gap.choice]
        body = Body(before + steps[::-1], results)
        body.prune()
        return body
