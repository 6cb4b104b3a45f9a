"""Sizes that a model keeps in tensors, as in `x.view(torch.div(n, 2, rounding_mode="floor"), 2)`.

torch would read such a tensor as data, and know nothing of the shapes that it gives. So each one's formula is kept
beside it, and takes its place wherever a size is expected.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from faithful_ops.frontend import private

_SPELLINGS: dict[str, Callable[..., Any]] = {
    "tensor as_tensor scalar_tensor long clone detach": lambda n: n,
    "add __add__ __radd__": operator.add,
    "sub __sub__": operator.sub,
    "__rsub__": lambda a, b: b - a,
    "mul __mul__ __rmul__": operator.mul,
    "div floor_divide __floordiv__": operator.floordiv,
    "remainder __mod__": operator.mod,
}
_ARITHMETIC = {name: function for names, function in _SPELLINGS.items() for name in names.split()}
_FACTORIES = ("zeros", "ones", "empty", "arange")
_METHODS = frozenset(
    "view reshape unflatten expand repeat narrow as_strided pad new_zeros new_ones new_empty".split()  # noqa: SIM905
)


class SizeTensors:
    def __init__(self) -> None:
        self._known: dict[int, tuple[Tensor, int, SymInt]] = {}
        """By a tensor's id: the tensor, its count of writes, and its value."""

    def _number(self, x: Any) -> Any:
        _, writes, number = self._known.get(id(x), (None, 0, None))
        return x if number is None or writes != private.writes_to(x) else number

    def _in_slices(self, index: Any) -> Any:
        if isinstance(index, slice):
            return torch.fx.node.map_aggregate(index, self._number)
        return tuple(map(self._in_slices, index)) if type(index) is tuple else index

    def as_sizes(self, func: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The call's arguments, with formulas where it takes sizes."""
        name = getattr(func, "__name__", "") if self._known else ""
        if name in ("__getitem__", "__setitem__"):
            return (args[0], self._in_slices(args[1]), *args[2:]), kwargs
        if name not in _FACTORIES and name not in _METHODS:
            return args, kwargs
        first = name in _METHODS
        sizes, named = torch.fx.node.map_aggregate((args[first:], kwargs), self._number)
        return (*args[:first], *sizes), dict(named)

    def see(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        function = _ARITHMETIC.get(getattr(func, "__name__", ""))
        is_count = function and isinstance(result, Tensor) and result.ndim == 0 and result.dtype == torch.int64
        if not (function and is_count and kwargs.keys() <= {"rounding_mode", "dtype", "device"}):
            return
        if result.is_inference():  # Writes to it are not counted.
            return
        numbers = [self._number(x) for x in args]
        kinds = {type(x) for x in numbers}
        if SymInt not in kinds or not kinds <= {int, SymInt} or len(numbers) > 2:
            return
        # Only from 0 up do both ways of rounding agree.
        if kwargs.get("rounding_mode") != "trunc" or all(statically_known_true(x >= 0) for x in numbers):
            self._known[id(result)] = result, private.writes_to(result), function(*numbers)
