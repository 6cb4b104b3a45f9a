"""How far one tensor is from another, and whether that is more than PyTorch's own rounding noise."""

import copy
import math
from collections.abc import Iterator, Sequence

import torch

from faithful_ops.diagnose.report.records import Errors

ALLOWED = 10.0
"""How many times PyTorch's own error a file may have. docs/check-and-verify.md gives the measured margins."""
SUSPICIOUS = 3.0
"""Above this, the ops are asked too."""

ALLOWED_STEPS = 1.5
"""For a quantised model: how many times what one step at each rounding does to an output."""

_CHUNK = 1 << 18
_BINADES = 2100
# Cancellation gives a small value the noise of large ones, but a mask's -1e9 says nothing about a logit.
_REACH = 10


def _chunks(*tensors: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    """In float64, a piece at a time, so that a comparison needs little memory."""
    flat = [tensor.reshape(-1) for tensor in tensors]
    for start in range(0, flat[0].numel(), _CHUNK):
        yield [tensor[start : start + _CHUNK].double() for tensor in flat]


def _same(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def _gap(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """|a - b|, or 0 where either is not finite."""
    return (a - b).abs_().nan_to_num_(0.0, 0.0)


def _ulp(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    info = torch.finfo(dtype)
    exponents = torch.frexp(values.abs().nan_to_num_(0.0, 0.0).clamp_min_(info.tiny)).exponent
    return torch.exp2(exponents.double() - 1) * info.eps


def identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and (torch.equal(a, b) or bool(_same(a, b).all()))


def errors(got: torch.Tensor, want: torch.Tensor) -> Errors:
    """Relative errors leave out the values that should be zero."""
    if not want.is_floating_point():
        differ = got != want
        gaps, sizes = (got[differ].double() - want[differ].double()).abs().clamp_min(1), want[differ].double().abs()
        largest = _largest(gaps)
        return Errors(largest, _largest((gaps / sizes)[sizes > 0]), largest, len(gaps) / max(want.numel(), 1), 0, 0)
    absolute = relative = ulps = 0.0
    differing = nans = infinities = 0
    for g, w in _chunks(got, want):
        gap, other = _gap(g, w), ~_same(g, w)
        absolute = max(absolute, _largest(gap))
        relative = max(relative, _largest((gap / w.abs()).nan_to_num_(0.0, 0.0)))
        ulps = max(ulps, _largest(gap / _ulp(w, want.dtype)))
        nan = g.isnan() != w.isnan()
        differing, nans = differing + int(other.sum()), nans + int(nan.sum())
        infinities += int((other & ~nan & (g.isinf() | w.isinf())).sum())
    return Errors(absolute, relative, ulps, differing / max(want.numel(), 1), nans, infinities)


def _largest(values: torch.Tensor) -> float:
    return values.max().item() if values.numel() else 0.0


def distance(a: torch.Tensor, b: torch.Tensor) -> float:
    """The largest difference as a share of b's largest value. Infinite if a shape, NaN or infinity differs."""
    if a.shape != b.shape:
        return math.inf
    gap = size = 0.0
    for x, y in _chunks(a, b):
        if not (_same(x, y) | (x.isfinite() & y.isfinite())).all():
            return math.inf
        gap, size = max(gap, _largest(_gap(x, y))), max(size, _largest(y.abs().nan_to_num_(0.0, 0.0)))
    return gap / (size or gap or 1.0)


def _binade(values: torch.Tensor) -> torch.Tensor:
    return torch.where(values == 0, 0, torch.frexp(values.nan_to_num(0.0, 0.0, 0.0)).exponent.long() + 1075)


class Noise:
    """PyTorch's own error in one tensor, by the size of the value. `exact` is the float64 run's result."""

    def __init__(self, eager: torch.Tensor, exact: torch.Tensor) -> None:
        self.eager, self.exact = eager, exact
        self.flips = 0
        """For integers: in how many places eager is not the float64 run."""
        self._largest = torch.zeros(_BINADES + _REACH, dtype=torch.float64)
        self._counts = torch.zeros(_BINADES, dtype=torch.int64)
        self.add(eager, exact)

    def copy(self) -> "Noise":
        other = copy.copy(self)
        other._largest, other._counts = self._largest.clone(), self._counts.clone()
        return other

    def add(self, eager: torch.Tensor, exact: torch.Tensor) -> None:
        """Take in one more sample of the noise."""
        if eager.shape != exact.shape:
            return
        if not eager.is_floating_point():
            self.flips = max(self.flips, int((eager != exact).sum()))
            return
        for e, x in _chunks(eager, exact):
            binades = _binade(x)
            self._largest.scatter_reduce_(0, binades, _gap(e, x), "amax")
            self._counts += torch.bincount(binades, minlength=_BINADES)

    def _levels(self) -> torch.Tensor:
        """For each binade, the worst noise up to `_REACH` binades above it, and at least up to the median value."""
        totals = self._counts[1:].cumsum(0)
        median = int(torch.searchsorted(totals, (totals[-1] + 1) // 2)) + 1
        return self._largest.cummax(0).values[torch.arange(_BINADES).clamp_min(median) + _REACH]

    def _units(self, levels: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
        info = torch.finfo(self.eager.dtype)
        rounding = exact.abs().nan_to_num_(0.0, 0.0).clamp_min_(info.tiny).mul_(info.eps / 2).clamp_min_(5e-324)
        return torch.maximum(levels[_binade(exact)], rounding)

    def units(self) -> torch.Tensor:
        """For each value of a floating tensor, the error that is an `excess` of 1."""
        return self._units(self._levels(), self.exact.double())

    def excess(self, got: torch.Tensor) -> float:
        """The file's worst error, in units of the noise. A value is judged by the nearer of eager and float64."""
        if got.shape != self.eager.shape:
            return math.inf
        if not got.is_floating_point():
            wrong = int(((got != self.eager) & (got != self.exact)).sum())
            return wrong / self.flips if self.flips else math.inf if wrong else 0.0
        levels, worst = self._levels(), 0.0
        for g, e, x in _chunks(got, self.eager, self.exact):
            error = torch.fmin((g - e).abs_(), (g - x).abs_()).nan_to_num_(math.inf, math.inf)
            # Where eager overflows and float64 does not, the file must overflow too.
            error.masked_fill_(~(e.isfinite() & g.isfinite()), math.inf).masked_fill_(_same(g, e), 0.0)
            worst = max(worst, _largest(error.div_(self._units(levels, x))))
        return worst

    def _extremes(self) -> tuple[float, float]:
        values = self.exact[self.exact.isfinite()]
        return (float(values.min()), float(values.max())) if values.numel() else (0.0, 0.0)

    def hides_anything(self, excess: float) -> bool:
        """Whether zeros or shuffled values would pass too, or be nearly as close as a file with this excess."""
        decoy = self.decoy_excess() if excess else None
        return decoy is not None and decoy <= max(ALLOWED, 4 * excess)

    def decoy_excess(self) -> float | None:
        """The least excess of zeros and of shuffled values. None if the noise is sure to hide nothing."""
        if not (self.eager.is_floating_point() or self.flips):
            return None
        exact, dtype, (least, most) = self.exact, self.eager.dtype, self._extremes()
        noise, rounding = float(self._largest.max()), torch.finfo(dtype).eps if dtype.is_floating_point else 0.0
        if rounding and most - least > 100 * ALLOWED * (noise + rounding * max(most, -least)):
            return None
        # One cycle through all the places, so that no value stays where it was.
        order = torch.randperm(exact.numel(), generator=torch.Generator().manual_seed(0))
        shuffled = exact.flatten().clone().index_copy_(0, order, exact.flatten()[order.roll(1)]).reshape(exact.shape)
        found = []
        for decoy in (torch.zeros_like(exact), shuffled):
            # A result that is truly zero or constant has no signal to lose, nor has one that varies by a few roundings.
            has_signal = errors(decoy, exact).max_abs > 1e-3 * noise and distance(decoy, exact) > 16 * rounding
            found += [self.excess(decoy.to(dtype))] if has_signal else []
        return min(found, default=None)

    def is_coarse(self) -> bool:
        """Whether there is enough noise to hide a real fault, as there always is in half precision."""
        if not self.eager.is_floating_point():
            return self.flips > 0
        return torch.finfo(self.eager.dtype).eps > 1e-4 or distance(self.eager, self.exact) > 1e-4


class Reach:
    """How far an output moves if some values of each quantised op are one step off: at worst, and on the whole."""

    def __init__(self, eager: torch.Tensor) -> None:
        self.eager, self.largest, self.length = eager, 0.0, 0.0

    def _gaps(self, other: torch.Tensor) -> tuple[float, float]:
        """The largest and the Euclidean length. An index or a flag is right or wrong, by whatever amount."""
        is_count = not self.eager.is_floating_point() and self.eager.dtype.itemsize > 1
        gaps = [(a != b).double() if is_count else _gap(a, b) for a, b in _chunks(other, self.eager)]
        return max(map(_largest, gaps), default=0.0), math.sqrt(sum(float(gap.square().sum()) for gap in gaps))

    def add(self, moved: torch.Tensor) -> None:
        if moved.shape == self.eager.shape:
            largest, length = self._gaps(moved)
            self.largest, self.length = max(self.largest, largest), max(self.length, length)

    def excess(self, got: torch.Tensor) -> float:
        """By the length, an error of one step in every value counts as many."""
        largest, length = self._gaps(got)
        return max(largest / self.largest, length / self.length) if self.largest else math.inf if largest else 0.0


def misrounded(got: torch.Tensor, exact: torch.Tensor, excused: Sequence[torch.Tensor] = ()) -> float:
    """The share of half-precision values that rounding a float32 result cannot explain."""
    count = 0
    for g, x, *others in _chunks(got, exact, *excused):
        slack = 2.0**-18 * _largest(x.abs().nan_to_num_(0.0, 0.0))
        wrong = _gap(g, x) > _ulp(x, got.dtype) / 2 + slack
        for other in others:
            wrong &= g != other
        count += int(wrong.sum())
    return count / max(got.numel(), 1)


def outside_tolerance(got: torch.Tensor, want: torch.Tensor, rtol: float, atol: float) -> int:
    if not want.is_floating_point():
        return int((got != want).sum())
    return sum(int((~torch.isclose(g, w, rtol, atol, equal_nan=True)).sum()) for g, w in _chunks(got, want))
