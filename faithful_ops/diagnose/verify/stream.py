"""Several calls in a row, for a model that keeps something from one call to the next."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import torch

from faithful_ops.diagnose import eager
from faithful_ops.diagnose.calls import Call, as_real, flat_results
from faithful_ops.diagnose.verify.measure import identical
from faithful_ops.frontend import private
from faithful_ops.frontend.isolation import cloned

STEPS = 3


def _held(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The buffers, and the tensors in plain attributes, which a model can write just as well."""
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, part in module.named_modules(remove_duplicate=False)
        for name, value in chain(vars(part).items(), part.named_buffers("", False, False))
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized
        if not (value.is_meta or torch.nn.parameter.is_lazy(value))
    }


def _differ(a: Any, b: Any) -> bool:
    return a is not b if a is None or b is None else not identical(as_real(a), as_real(b))


def _varied(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.detach() * 0.75
    # What is sorted may have to be, as offsets and lengths do.
    steps = tensor.flatten().long().diff()
    return tensor if (steps >= 0).all() or (steps <= 0).all() else tensor.roll(1, -1)


def _other(call: Call) -> Call:
    """With the same values in every step, a buffer that keeps the last input would stand still."""
    args, kwargs = private.tree_map_only(torch.Tensor, _varied, (call.args, call.kwargs))
    return Call(args, kwargs, call.state)


def written_by(module: torch.nn.Module, call: Call) -> list[str]:
    """The buffers and attributes that a call or two give other values."""
    own, written = _held(module), dict[str, None]()
    with contextlib.suppress(Exception), eager.running(module):
        for step in map(Call.cloned, (call, _other(call)) if own else (call,)):
            module(*step.args, **step.kwargs)
            written |= dict.fromkeys(name for name, tensor in _held(module).items() if _differ(tensor, own.get(name)))
    return [name for name in own | written if name in written]


@dataclass(frozen=True)
class _After:
    """What one step leaves."""

    results: list[Any]
    held: dict[str, torch.Tensor]


class Stream:
    """The steps for one input, as eager runs them."""

    def __init__(self, module: torch.nn.Module, call: Call, written: Collection[str]) -> None:
        self.module, self.written = module, written
        self._after = self._run(calls := [_other(call) if k % 2 else call for k in range(STEPS)])
        if len(self._after) < STEPS:
            self._after = self._run(calls := [call] * STEPS)
        self.calls = calls[: len(self._after)]
        """Fewer than `STEPS` if eager raises, as it does when a cache is full."""

    def _run(self, calls: Sequence[Call], frozen: Collection[str] = ()) -> list[_After]:
        found, first = [], _held(self.module)
        with contextlib.suppress(Exception), eager.running(self.module):
            for call in map(Call.cloned, calls):
                leaves = flat_results(self.module(*call.args, **call.kwargs)).values()
                results = [cloned(torch.as_tensor(x)) for x in leaves if isinstance(x, torch.Tensor | int | float)]
                held = {name: cloned(x) for name, x in _held(self.module).items() if name in self.written}
                found.append(_After(results, held))
                for name in frozen:
                    owner, _, attribute = name.rpartition(".")
                    setattr(self.module.get_submodule(owner), attribute, cloned(first[name]) if name in first else None)
        return found

    def later_steps(self, label: str) -> Iterator[tuple[str, Call]]:
        for k in range(1, len(self.calls)):
            yield f"{label}, step {k + 1}", replace(self.calls[k], earlier=tuple(self.calls[:k]))

    def still_changing(self) -> list[str]:
        """A cache, or a buffer that is only clamped, changes in the first call alone."""
        pairs = list(pairwise(step.held for step in self._after))
        return [name for name in self.written if any(_differ(a.get(name), b.get(name)) for a, b in pairs)]

    def _needs(self, names: Collection[str]) -> bool:
        frozen = self._run(self.calls, names)
        pairs = zip(frozen, self._after, strict=False)
        return len(frozen) < len(self._after) or any(any(map(_differ, a.results, b.results)) for a, b in pairs)

    def needed(self, names: Sequence[str]) -> list[str]:
        """Those of `names` without whose new values the results are others."""
        if not names or not self._needs(names):
            return []
        return [name for name in names if self._needs([name])] or list(names)
