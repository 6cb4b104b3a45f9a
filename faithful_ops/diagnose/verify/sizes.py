"""Inputs of other sizes than the example's, for a file with dynamic axes."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx
import torch
from torch.overrides import TorchFunctionMode

from faithful_ops.diagnose import calls, eager
from faithful_ops.diagnose import observing as inspection
from faithful_ops.diagnose.calls import Call, Model
from faithful_ops.frontend import private

Range: TypeAlias = tuple[float, float]
Sizes: TypeAlias = dict[str, int]
"""A value for some of the file's symbols."""

_ANY: Range = (1, math.inf)
_TERM = re.compile(r"(?:(\d+)\*)?([A-Za-z_]\w*)|(\d+)")
_SMALL_INPUT = 1 << 18


@dataclass(frozen=True)
class _Axis:
    """A dynamic axis of one input. Its size is a sum of symbols, each with a whole factor, and a constant."""

    leaf: str
    index: int
    size: int
    factors: Mapping[str, int]
    allowed: Range


def _factors(name: str, fallback: str) -> dict[str, int]:
    """Of "2*n + m - 1", {"n": 2, "m": 1}. Any other name is a symbol of its own."""
    terms = [_TERM.fullmatch(term) for term in re.sub(r" - (\d+)$", "", name).split(" + ")]
    found = {term[2]: int(term[1] or 1) for term in terms if term and term[2]}
    return found if all(terms) and found else {name or fallback: 1}


def _declared(model: Model, example: Call, shapes: Any, leaves: dict[str, Any]) -> dict[tuple[str, int], Range]:
    """The ranges that the user gave, in `dynamic_shapes` or in an ExportedProgram."""
    if isinstance(model, torch.export.ExportedProgram):
        # Tracing records a least size of 2 where none was declared.
        return {
            (name, i): (least if least > 2 else 1, most)
            for name, ranges in zip(leaves, inspection.input_ranges(model), strict=False)
            for i, (least, most) in enumerate(ranges)
        }
    asked = inspection.dynamic_axes(model, example.args, example.kwargs, shapes) if shapes else {}
    return {
        (name, i): (float(getattr(dim, "min", None) or 1), float(getattr(dim, "max", None) or math.inf))
        for name, leaf in leaves.items()
        for i, dim in asked.get(id(leaf), {}).items()
    }


def _recorded(graph: onnx.GraphProto, symbols: Sequence[str]) -> tuple[dict[str, Range], set[str]]:
    """The range that tracing left each symbol, and the symbols that were renamed afterwards, as a `Dim`'s is."""
    text = "".join(entry.value for entry in graph.metadata_props if entry.key.endswith(".range_constraints"))
    ranges = {
        name: (float(least) if int(least) > 2 else 1, float(most) if most.isdigit() else math.inf)
        for name, least, most in re.findall(r"(?:{|, )(s\d+): VR\[(\d+), (\w+)\]", text)
    }
    # The record keeps the old names, in the order of the inputs.
    old, new = [name for name in ranges if name not in symbols], [name for name in symbols if name not in ranges]
    renamed = dict(zip(new, map(ranges.get, old), strict=True)) if len(old) == len(new) else {}
    return {**ranges, **renamed}, set(renamed)  # type: ignore[dict-item]


def _are_counts(value: Any) -> bool:
    is_whole = isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64)
    return is_whole and value.ndim == 1 and len(value) > 0 and bool(value.min() >= 0)


def _is_offsets(tensor: torch.Tensor) -> bool:
    return _are_counts(tensor) and bool(tensor[0] == 0 and (tensor.diff() >= 0).all())


def _following(counts: torch.Tensor, old: int, new: int) -> torch.Tensor:
    """Lengths or offsets along an axis that changes its size stay within it, and reach its end if they did."""
    if counts.max() == old or (_is_offsets(counts) and new < counts.max() < old):
        return torch.where(counts == old, new, counts.clamp_max(new))
    return counts


class _WellFormedBags(TorchFunctionMode):
    """Eager does not check a last offset, and can end the process on a wrong one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "embedding_bag" in getattr(func, "__name__", ""):
            indices = args[0] if func is torch.nn.functional.embedding_bag else args[1]
            offsets = args[2] if len(args) > 2 else kwargs.get("offsets")
            has_last = kwargs.get("include_last_offset", len(args) > 7 and args[7] is True)
            if has_last and offsets is not None and (len(offsets) < 2 or offsets[-1] != len(indices)):
                raise ValueError("the last offset is not the number of indices")
        return func(*args, **kwargs)


def _resized(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    """The first items, or all of them with new ones in between, so that what was sorted stays so.

    A new item is a blend of its neighbours, since a copy would tie in a sort. Indices and masks are copied.
    """
    count = tensor.shape[axis]
    if 1 < size < count and _is_offsets(tensor):
        return torch.cat([tensor[: size - 1], tensor[-1:]])
    if size <= count:
        return tensor.narrow(axis, 0, size).clone(memory_format=torch.contiguous_format)
    extra = torch.rand(size - count, generator=torch.Generator().manual_seed(size), dtype=torch.float64) * (count - 1)
    at = torch.cat([torch.arange(count), extra]).sort().values.to(tensor.device)
    nearest = tensor.index_select(axis, at.round().long())
    if not (tensor.is_complex() or (tensor.is_floating_point() and (tensor != tensor.round()).any())):
        return nearest
    share = at.frac().to(tensor.dtype).reshape(-1, *[1] * (tensor.ndim - 1 - axis))
    blend = tensor.index_select(axis, at.floor().long()).lerp(tensor.index_select(axis, at.ceil().long()), share)
    return blend.where(blend.isfinite(), nearest)


class OtherSizes:
    """The sizes to try. Axes that the file gives one name move together."""

    def __init__(self, graph: onnx.GraphProto, model: Model, module: torch.nn.Module, example: Call, shapes: Any):
        self.module, self.example, self.leaves = module, example, example.leaves(module)
        declared = _declared(model, example, shapes, self.leaves)
        self.axes = [
            _Axis(leaf, i, size, _factors(dim.dim_param, f"{leaf}[{i}]"), declared.get((leaf, i), _ANY))
            for leaf, spec in zip(calls.input_order(graph, self.leaves), graph.input, strict=True)
            for i, (dim, size) in enumerate(
                zip(spec.type.tensor_type.shape.dim, getattr(self.leaves[leaf], "shape", ()), strict=False)
            )
            if not dim.HasField("dim_value")
        ]
        self.now: Sizes = {}
        for axis in sorted(self.axes, key=lambda axis: sum(axis.factors.values())):
            for symbol, factor in axis.factors.items():
                self.now.setdefault(symbol, axis.size // factor)
        self.symbols = list(dict.fromkeys(symbol for axis in self.axes for symbol in axis.factors))
        self.traced, renamed = _recorded(graph, self.symbols)
        self.limits = {} if declared else {name: self.traced[name] for name in renamed if self.traced[name] != _ANY}
        """With no ranges from the user, those that the file records for its named axes count as declared."""

    def _size(self, axis: _Axis, sizes: Sizes) -> int:
        return axis.size + sum(
            k * (sizes.get(name, self.now[name]) - self.now[name]) for name, k in axis.factors.items()
        )

    def _is_allowed(self, sizes: Sizes) -> bool:
        if not all(least <= sizes.get(name, least) <= most for name, (least, most) in self.limits.items()):
            return False
        moved = [(axis, size) for axis in self.axes if (size := self._size(axis, sizes)) != axis.size]
        # An empty example has no values to build from.
        return bool(moved) and all(axis.size and axis.allowed[0] <= size <= axis.allowed[1] for axis, size in moved)

    def _choices(self, symbol: str) -> Iterator[list[int]]:
        """For each kind of size, some to try in turn: the model may want a multiple, or have a range."""
        n = self.now[symbol]
        step = n if n < 512 else n // 4
        yield [n + step, n + step // 2, n + 2, n + 1]
        yield [(n + step // 2 + 1) | 1, (n + 1) | 1, (n - 2) | 1]
        yield [size for size in (n // 2, n - n // 4, n - 1) if size > 1]
        yield [1]
        # Where tracing limited a size, the model's code takes another path just past the limit.
        least, most = self.traced.get(symbol, _ANY)
        values = sum(leaf.numel() for leaf in self.leaves.values() if isinstance(leaf, torch.Tensor))
        yield [int(least) - 1] * (least > 1)
        yield [int(most) + 1] if most < max(4 * n, n * _SMALL_INPUT / max(values, 1)) else []

    def _peers(self, symbol: str) -> list[str]:
        """Tokens and their mask often have two names for one axis: it has the same position and size in both."""
        places = {(axis.index, axis.size) for axis in self.axes if symbol in axis.factors}
        peers = (name for axis in self.axes if (axis.index, axis.size) in places for name in axis.factors)
        return [name for name in dict.fromkeys(peers) if self.now[name] == self.now[symbol]]

    def _attempts(self) -> Iterator[list[Sizes]]:
        for symbol in self.symbols:
            equal = [other for other in self.symbols if self.now[other] == self.now[symbol]]
            for choices in self._choices(symbol):
                yield [dict.fromkeys(moved, n) for n in choices for moved in (self._peers(symbol), [symbol], equal)]
        if len(self.symbols) > 1:
            # Every axis at once, each with a size of its own if eager takes that.
            apart = {name: ((self.now[name] + 1) | 1) + 2 * i for i, name in enumerate(self.symbols)}
            yield [apart, {name: apart[self._peers(name)[0]] for name in self.symbols}]

    def _call(self, sizes: Sizes) -> tuple[str, Call]:
        leaves = dict(self.leaves)
        for axis in self.axes:
            if (size := self._size(axis, sizes)) != axis.size:
                leaves[axis.leaf] = _resized(leaves[axis.leaf].detach(), axis.index, size)
        for axis in self.axes:
            if axis.size > 1 and (size := self._size(axis, sizes)) != axis.size:
                others = [name for name, x in self.leaves.items() if name != axis.leaf and _are_counts(x)]
                leaves |= {name: _following(leaves[name], axis.size, size) for name in others}
        by_shape: dict[str, list[str]] = {}
        for name in dict.fromkeys(axis.leaf for axis in self.axes if self._size(axis, sizes) != axis.size):
            by_shape.setdefault(str(list(leaves[name].shape)), []).append(name)
        label = ", ".join(f"{' and '.join(names)} of {shape}" for shape, names in by_shape.items())
        layout = private.tree_structure((self.example.args, self.example.kwargs))
        return label, Call(*private.tree_unflatten(list(leaves.values()), layout))

    def offer(self, take: Callable[[str, Call], object]) -> None:
        """Give `take` each input with a label. If it raises, as eager does at a size that it refuses, try the next."""
        taken: dict[str, bool] = {}
        for attempts in self._attempts():
            for sizes in filter(self._is_allowed, attempts):
                label, call = self._call(sizes)
                if label not in taken:
                    taken[label] = False
                    with contextlib.suppress(Exception):
                        if any(map(_are_counts, self.leaves.values())):
                            eager.run(self.module, call, modes=[_WellFormedBags()])
                        take(label, call)
                        taken[label] = True
                if taken[label]:
                    break
