"""The answers that a model's conditions get on one path through its code."""

import itertools
import linecache
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import sympy

from faithful_ops.frontend.guards.axes import FreeAxes, Point, value_at

Facts = Mapping[sympy.Basic, bool]


@dataclass(frozen=True)
class Decision:
    formula: sympy.Basic
    """A condition on sizes. The truth of a tensor is a symbol of its own."""
    answer: bool
    line: str | None
    on_data: bool = False
    """The inputs' sizes do not decide it."""
    is_count: bool = False
    """It says that a number from data has the example's value."""
    sources: frozenset[str] | None = None
    """If no input's values decide it: the buffers that do, and `SIZES` if sizes do."""
    is_ours: bool = False
    """The model does not ask it. It sets apart the one size at which a side is like another graph."""

    @property
    def held(self) -> sympy.Basic:
        return self.formula if self.answer else sympy.Not(self.formula)


def statement_at(line: str | None) -> str:
    """The first word of a source line that is given as `path:12`."""
    path, _, number = (line or ":0").rpartition(":")
    return re.split(r"\W", linecache.getline(path, int(number)).strip(), maxsplit=1)[0]


def _as_bound(formula: sympy.Basic) -> tuple[sympy.Basic, sympy.Basic, sympy.Basic] | None:
    """For a comparison of integers: t, a and b such that it compares a * t + b with 0."""
    if isinstance(formula, sympy.Rel) and type(formula.lhs).__name__ == "ToFloat" and formula.rhs.is_zero:
        return formula.lhs.args[0], sympy.S.One, sympy.S.Zero  # torch asks this before it takes a root.
    if not (isinstance(formula, sympy.Rel) and all(getattr(side, "is_integer", False) for side in formula.args)):
        return None
    offset, rest = (formula.lhs - formula.rhs).as_coeff_Add()
    factor, term = rest.as_content_primitive()
    return (-term, -factor, offset) if term.could_extract_minus_sign() else (term, factor, offset)


def implied(formula: sympy.Basic, facts: Facts) -> bool | None:
    """The answer that the facts leave, if there is only one. Only facts about the same term are combined."""
    if formula in facts or (own := _as_bound(formula)) is None:
        return facts.get(formula)
    term = own[0]
    bounds = {fact: bound for fact in facts if (bound := _as_bound(fact)) and bound[0] == term}
    least = 0 if term.is_nonnegative or term == 0 else -math.inf
    is_remainder = type(term).__name__.endswith("Mod") and term.args[1].is_Integer and term.args[1] > 0
    least, most = (0, term.args[1] - 1) if is_remainder else (least, math.inf)
    # A comparison can change its answer only next to its root.
    roots = [-offset // factor for _, factor, offset in (own, *bounds.values()) if factor]
    values = {t for root in (0, *roots) for t in range(root - 1, root + 3) if least <= t <= most}

    def answer(relation: sympy.Basic, t: int) -> bool:
        _, factor, offset = bounds.get(relation, own)
        return bool(relation.func(factor * t + offset, 0))

    answers = {answer(formula, t) for t in values if all(answer(fact, t) == facts[fact] for fact in bounds)}
    return answers.pop() if len(answers) == 1 else None


def satisfies(point: Point, decisions: Sequence[Decision]) -> bool:
    return all(value_at(x.formula, point) == x.answer for x in reversed(decisions) if not x.on_data)


def _near(formula: sympy.Basic, axes: FreeAxes, start: Point) -> Iterator[Point]:
    numbers = {abs(int(n)) for n in formula.atoms(sympy.Number)} | set(start.values())

    def sizes(symbol: sympy.Symbol) -> list[int]:
        n = start[symbol]
        found = {*range(max(0, n - 8), n + 9), *range(6), *(n * 2**k for k in range(1, 12)), n // 2, n // 4}
        found |= {size + step for k in numbers for size in (k, k * -(-n // k) if k else 0) for step in (-1, 0, 1)}
        # torch treats 0 and 1 apart, so those come last.
        return sorted((size for size in found if size >= 0), key=lambda size: (size < 2, size < 1, abs(size - n)))

    # A product is 0 if any factor is, and a length is likelier to be than a batch.
    symbols = sorted(formula.free_symbols & start.keys(), key=lambda x: (-(axes.in_file[x].number or 0), str(x)))
    changes = [(symbol, size) for symbol in symbols for size in sizes(symbol)]
    # Axes that are equal in the example most likely have to be, as the lengths of a cache's layers do.
    for symbol, size in changes:
        alike = (
            x for x in start if start[x] == start[symbol] and axes.in_file[x].number == axes.in_file[symbol].number
        )
        yield axes.moved(dict.fromkeys(alike, size), start)
    yield from (axes.moved({symbol: size}, start) for symbol, size in changes)
    yield from ({**start, symbol: size} for symbol, size in changes)
    # An earlier condition may tie another axis to this one.
    for symbol, other in itertools.product(symbols, sorted(start, key=str)):
        for size in sizes(symbol) if other != symbol else ():
            for second in (size, start[other] + size - start[symbol], start[other] - size + start[symbol]):
                yield axes.moved({symbol: size, other: max(second, 0)}, start)


def sizes_for(decisions: Sequence[Decision], axes: FreeAxes, start: Point) -> Point | None:
    """Sizes at which all the answers are true, if a search finds some. All but the last are true at `start`."""
    points = itertools.chain([start], _near(decisions[-1].formula, axes, start))
    return next((point for point in points if satisfies(point, decisions)), None)


class Path:
    """It starts with some answers given. Each further condition gets one answer, and keeps it."""

    def __init__(self, given: Sequence[Decision] = (), point: Point | None = None, likely: Facts | None = None) -> None:
        self.given, self.decisions = tuple(given), list(given)
        self.point = point
        """Sizes that lead this way. The example's path has none of its own."""
        self.facts = {decision.formula: decision.answer for decision in given}
        self.likely = likely or {}
        """Answers to try first, though `point` may give others."""
        self.asked: set[sympy.Basic] = set()

    def fixed_sizes(self) -> dict[sympy.Basic, sympy.Basic]:
        held = (decision.held for decision in self.given if not decision.on_data)
        return {x.lhs: x.rhs for x in held if isinstance(x, sympy.Eq) and x.lhs.is_Symbol and x.rhs.is_Integer}

    def answer(self, formula: sympy.Basic, decide: Callable[[], Decision]) -> bool:
        self.asked.add(formula)
        if (known := implied(formula, self.facts)) is not None:
            return known
        self.decisions.append(decision := decide())
        self.facts[formula] = decision.answer
        return decision.answer

    def on_sizes(self, formula: sympy.Basic, in_example: bool, line: str | None) -> bool:
        def decide() -> Decision:
            value = None if self.point is None else value_at(formula, self.point)
            return Decision(formula, self.likely.get(formula, in_example if value is None else bool(value)), line)

        return self.answer(formula, decide)
