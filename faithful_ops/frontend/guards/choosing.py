"""Which of tracing's assumptions become guards."""

import itertools
from collections.abc import Iterable, Iterator, Mapping

import sympy

from faithful_ops.frontend.guards.assumptions import Assumption, Kind, with_zero
from faithful_ops.frontend.guards.axes import FreeAxes, Point, holds
from faithful_ops.frontend.guards.trials import Outcome, Trials
from faithful_ops.onnx.size_formulas import is_computable

_LONGEST_TRIAL = 4097


def _is_about_edges(formula: sympy.Basic) -> bool:
    """Whether it is sure to hold when every size is at least 2."""
    whole = formula.replace(lambda part: type(part).__name__ == "ToFloat", lambda part: part.args[0])
    moved = whole.xreplace({size: size + 2 for size in formula.free_symbols})
    return (moved.expand() if isinstance(moved, sympy.Rel) else moved) is sympy.true


def _near_its_numbers(formula: sympy.Basic) -> set[int]:
    near = {abs(int(bound)) + step for bound in formula.atoms(sympy.Integer) for step in (-1, 1)}
    return {n for n in near if 0 <= n <= _LONGEST_TRIAL}


def _bound(formula: sympy.Basic) -> tuple[sympy.Symbol, bool, int] | None:
    """For `n > 4`: n, True for a lower bound, and 5."""
    if not isinstance(formula, sympy.Rel) or isinstance(formula, sympy.Eq | sympy.Ne):
        return None
    is_strict = isinstance(formula, sympy.Gt | sympy.Lt)
    if formula.gts.is_Symbol and formula.lts.is_Integer:
        return formula.gts, True, int(formula.lts) + is_strict
    return (
        (formula.lts, False, int(formula.gts) - is_strict) if formula.lts.is_Symbol and formula.gts.is_Integer else None
    )


def tightest(guards: Mapping[sympy.Basic, str | None]) -> dict[sympy.Basic, str | None]:
    """Without the bounds that others imply. `while i < n` leaves one for each pass, and together they fix n."""
    bounds = {formula: bound for formula in guards if (bound := _bound(formula))}
    best: dict[tuple[sympy.Symbol, bool], int] = {}
    for symbol, is_lower, size in bounds.values():
        best[symbol, is_lower] = (max if is_lower else min)(size, best.get((symbol, is_lower), size))
    kept: dict[sympy.Basic, str | None] = {}
    for formula, line in guards.items():
        if formula not in bounds:
            kept.setdefault(formula, line)
        elif best[bounds[formula][:2]] == bounds[formula][2]:
            symbol, is_lower, size = bounds[formula]
            kept.setdefault(sympy.Eq(symbol, size) if best.get((symbol, not is_lower)) == size else formula, line)
    return kept


class Chooser:
    def __init__(self, axes: FreeAxes, trials: Trials) -> None:
        self._axes, self._trials = axes, trials
        self._fixed = {symbol: size for symbol, size in axes.traced_as.items() if size.is_number}
        self.guards: dict[sympy.Basic, str | None] = {}
        """Each condition, with its source line."""
        self.allowed: list[Point] = []
        """Sizes that break one of torch's own assumptions, and that the file takes all the same."""

    def add(self, formula: sympy.Basic, line: str | None) -> None:
        if not is_computable(formula):
            for symbol in sorted(formula.free_symbols, key=str):
                self.add(sympy.Eq(symbol, self._axes.example[symbol]), line)
        elif formula.free_symbols:
            self.guards.setdefault(formula, line)

    def _is_harmless(self, edge: Point) -> bool:
        """What differs at 2 as well shows nothing about 0 or 1, and the file is left to take that size."""
        at_edge, at_two = (self._axes.sizes(self._axes.moved(x)) for x in (edge, dict.fromkeys(edge, 2)))
        if self._trials.outcome(at_edge) is Outcome.SAME:
            return True
        return self._trials.outcome(at_two) is not Outcome.SAME and not self._trials.differs(at_edge, at_two)

    def _breaking(self, formula: sympy.Basic, least: int) -> Iterator[Point]:
        """Sizes near the example's, or small ones, at which the formula is false."""
        for symbol in sorted(formula.free_symbols, key=str):
            n = self._axes.example[symbol]
            for size in dict.fromkeys((n - 1, n + 1, n - 2, n + 2, n - 3, n + 3, n // 2, 5, 4, 3, 2, 1, 2 * n)):
                if size >= least and not holds(formula, point := self._axes.moved({symbol: size})):
                    yield point

    def _branch(self, formula: sympy.Basic, line: str | None) -> None:
        """A model often treats 0 or 1 apart only to save work, and then the traced path is right there too."""
        if not _is_about_edges(formula):
            self.add(formula, line)
            return
        symbols = sorted(formula.free_symbols, key=str)
        edges = [{symbol: n} for symbol in symbols for n in (0, 1)] + [dict.fromkeys(symbols, 1)] * (len(symbols) > 1)
        broken = [edge for edge in edges if not holds(formula, self._axes.moved(edge))]
        harmless = [edge for edge in broken if self._is_harmless(edge)]
        if harmless != broken:
            self.add(sympy.Or(formula, *(sympy.And(*map(sympy.Eq, x, x.values())) for x in harmless)), line)

    def _count(self, formula: sympy.Basic, line: str | None) -> None:
        """A model that joins the pieces again, or takes only the first, does not depend on their number."""
        sizes = [self._axes.sizes(point) for point in self._breaking(formula, least=1)]
        if not sizes or any(self._trials.outcome(other) is not Outcome.SAME for other in sizes):
            self.add(formula, line)

    def _internal(self, formula: sympy.Basic, line: str | None) -> None:
        """Nearly all are about memory layout, so one becomes a guard only if it is seen to change a result."""
        self._try(formula, self._breaking(formula, least=2), line)

    def _try(self, formula: sympy.Basic, breaking: Iterable[Point], line: str | None) -> None:
        """At the first of these sizes that the guards so far let through."""
        point = next((point for point in breaking if all(holds(x, point) for x in self.guards)), None)
        if point is None or point in self.allowed:
            return
        if self._trials.differs(self._axes.sizes(point)):
            self.add(formula, line)
        else:
            self.allowed.append(point)

    def model_works_beyond(self, formula: sympy.Basic) -> bool:
        """Whether the model has an answer at a size, other than 0, at which this guard would stop the run."""
        near = sorted(n for n in _near_its_numbers(formula) if n > 0)
        points = (self._axes.moved({symbol: n}) for symbol in sorted(formula.free_symbols, key=str) for n in near)
        breaking = itertools.chain(self._breaking(formula, least=1), (x for x in points if not holds(formula, x)))
        outcomes = (self._trials.outcome(self._axes.sizes(point)) for point in itertools.islice(breaking, 3))
        return any(outcome is not Outcome.MODEL_FAILS for outcome in outcomes)

    def _slice(self, formula: sympy.Basic, line: str | None) -> None:
        """To torch `x[:1]` always has one item, and `x[:20]` is all of x if that was declared to be shorter."""
        sizes = sorted(_near_its_numbers(formula) | {0}, reverse=True)
        for symbol in sorted(formula.free_symbols, key=str):
            points = (self._axes.moved({symbol: n}) for n in sizes)
            self._try(formula.canonical, (point for point in points if not holds(formula, point)), line)

    def _fixed_by_torch(self, symbol: sympy.Symbol, line: str | None) -> None:
        """The file's input still takes any size, and stays so unless the constant is seen to change a result."""
        example = self._axes.example
        # An axis of 1 that was broadcast may grow to the size of any other.
        others = sorted({2, *example.values()} - {0, 1})[:6] if example[symbol] == 1 else [1, example[symbol] + 1]
        points = [example | {symbol: size} for size in others]
        if any(self._trials.differs(self._axes.sizes(point)) for point in points):
            self.add(sympy.Eq(symbol, example[symbol]), line)
        else:
            self.allowed += points

    def consider(self, assumption: Assumption) -> None:
        formula, kind, line = with_zero(assumption.formula), assumption.kind, assumption.line
        if not formula.free_symbols <= self._axes.example.keys():
            return  # It is about a size that depends on data.
        if kind is Kind.FIXED:
            if formula not in self.guards:
                self._fixed_by_torch(formula.lhs, line)
        elif kind is Kind.NUMBER and formula.free_symbols <= self._fixed.keys():
            for symbol in sorted(formula.free_symbols, key=str):
                self.add(sympy.Eq(symbol, self._fixed[symbol]), line)
        elif (formula := formula.xreplace(self._fixed)).free_symbols:
            ways = {
                Kind.NUMBER: self.add,
                Kind.BRANCH: self._branch,
                Kind.COUNT: self._count,
                Kind.SLICE: self._slice,
            }
            ways.get(kind, self._internal)(formula, line)
