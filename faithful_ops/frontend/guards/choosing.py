"""Which of tracing's assumptions become guards."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import sympy

from faithful_ops.frontend.guards.assumptions import Assumption, Kind, with_zero
from faithful_ops.frontend.guards.axes import FreeAxes, Point, holds
from faithful_ops.frontend.guards.trials import Outcome, Trials
from faithful_ops.frontend.paths.path import implied
from faithful_ops.onnx.guards import Reason
from faithful_ops.onnx.size_formulas import is_computable


def _near_its_numbers(formula: sympy.Basic) -> set[int]:
    near = {abs(int(bound)) + step for bound in formula.atoms(sympy.Integer) for step in (-1, 1)}
    return {n for n in near if 0 <= n < 2**31}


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


def tightest(guards: Mapping[sympy.Basic, Reason]) -> dict[sympy.Basic, Reason]:
    """Without the bounds that others imply. `while i < n` leaves one for each pass, and together they fix n."""
    bounds = {formula: bound for formula in guards if (bound := _bound(formula))}
    best: dict[tuple[sympy.Symbol, bool], int] = {}
    for symbol, is_lower, size in bounds.values():
        best[symbol, is_lower] = (max if is_lower else min)(size, best.get((symbol, is_lower), size))
    kept: dict[sympy.Basic, Reason] = {}
    for formula, line in guards.items():
        if formula not in bounds:
            kept.setdefault(formula, line)
        elif best[bounds[formula][:2]] == bounds[formula][2]:
            symbol, is_lower, size = bounds[formula]
            kept.setdefault(sympy.Eq(symbol, size) if best.get((symbol, not is_lower)) == size else formula, line)
    return kept


class Chooser:
    def __init__(self, axes: FreeAxes, trials: Trials, starts: Sequence[Point]) -> None:
        """Other sizes are looked for near each of `starts`."""
        self._axes, self._trials, self._starts = axes, trials, starts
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

    def _breaking(self, formula: sympy.Basic, least: int) -> Iterator[Point]:
        """Sizes near the example's, or else small or large ones, at which the formula is false."""
        yield from (start for start in self._starts if not holds(formula, start))
        for start, symbol in itertools.product(self._starts, sorted(formula.free_symbols, key=str)):
            n = start[symbol]
            near = (n - 1, n + 1, n - 2, n + 2, n - 3, n + 3, n // 2, 5, 4, 3, 2, 1, 2 * n)
            for size in dict.fromkeys((*near, 8 * n, 64 * n, 1024 * n)):
                if size >= least and not holds(formula, point := self._axes.moved({symbol: size}, start)):
                    yield point

    def _internal(self, formula: sympy.Basic, line: str | None) -> None:
        """Nearly all are about memory layout, so one becomes a guard only if the graph differs without it."""
        self._try(formula, self._breaking(formula, least=2), line)

    def _try(self, formula: sympy.Basic, breaking: Iterable[Point], line: str | None) -> None:
        """At the first of these sizes that the model takes along this path, and the guards so far let through."""
        points = (x for x in breaking if self._trials.leads_here(x) and all(holds(guard, x) for guard in self.guards))
        for point in itertools.islice(points, 2):
            if self._trials.differs(point):
                self.add(formula, line)
                return
            if self._trials.outcome(point) is not Outcome.MODEL_FAILS:
                self.allowed += [point] * (point not in self.allowed)
                return

    def _declared(self, formula: sympy.Basic, line: str | None) -> None:
        """Just outside a declared range, and far outside it."""
        (symbol,), (bound,) = formula.free_symbols, formula.atoms(sympy.Integer)
        for size in (bound + 1, 1000 * bound + 7) if isinstance(formula, sympy.Le) else (bound - 1, 1):
            self._try(formula, (self._axes.moved({symbol: int(size)}, start) for start in self._starts), line)

    def model_works_beyond(self, formula: sympy.Basic) -> bool:
        """Whether the model has an answer at a size, other than 0, at which this guard would stop the run."""
        near = sorted(n for n in _near_its_numbers(formula) if n > 0)
        points = (self._axes.moved({symbol: n}) for symbol in sorted(formula.free_symbols, key=str) for n in near)
        breaking = itertools.chain(self._breaking(formula, least=1), (x for x in points if not holds(formula, x)))
        outcomes = (self._trials.outcome(point) for point in itertools.islice(breaking, 3))
        return any(outcome is not Outcome.MODEL_FAILS for outcome in outcomes)

    def _slice(self, formula: sympy.Basic, line: str | None) -> None:
        """To torch `x[:1]` always has one item, and `x[:20]` is all of x if that was declared to be shorter."""
        sizes = sorted(_near_its_numbers(formula) | {0}, reverse=True)
        for symbol in sorted(formula.free_symbols, key=str):
            points = (self._axes.moved({symbol: n}, start) for n in sizes for start in self._starts)
            self._try(formula.canonical, (point for point in points if not holds(formula, point)), line)

    def _fixed_by_torch(self, symbol: sympy.Symbol, line: str | None) -> None:
        """The file's input still takes any size, and stays so unless the graph differs there."""
        example = self._axes.example
        # An axis of 1 that was broadcast may grow to the size of any other.
        others = sorted({2, *example.values()} - {0, 1})[:6] if example[symbol] == 1 else [1, example[symbol] + 1]
        points = [example | {symbol: size} for size in others]
        if any(self._trials.differs(point) for point in points):
            self.add(sympy.Eq(symbol, example[symbol]), line)
        else:
            self.allowed += points

    def consider(self, assumption: Assumption) -> None:
        formula, kind, line = with_zero(assumption.formula), assumption.kind, assumption.line
        if not formula.free_symbols <= self._axes.example.keys():
            return  # It is about a size that depends on data, and torch has put an assertion into the graph.
        if implied(formula, {}):
            return
        if kind is Kind.FIXED:
            if formula not in self.guards:
                self._fixed_by_torch(formula.lhs, line)
        elif kind is Kind.NUMBER and formula.free_symbols <= self._fixed.keys():
            for symbol in sorted(formula.free_symbols, key=str):
                self.add(sympy.Eq(symbol, self._fixed[symbol]), line)
        elif (formula := formula.xreplace(self._fixed)).free_symbols:
            ways = {Kind.NUMBER: self.add, Kind.BRANCH: self.add, Kind.SLICE: self._slice, Kind.RANGE: self._declared}
            ways.get(kind, self._internal)(formula, line)
