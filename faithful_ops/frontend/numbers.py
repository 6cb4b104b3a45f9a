"""Python's `int`, `float`, `len`, `range` and `math`, for code that calls them on a size or on a tensor.

Those must give a plain number, which fixes the size. So a module that is seen to do that gets these in their place
among its globals, while it is traced. Python's own builtins stay as they are.
"""

import contextlib
import functools
import linecache
import math
import operator
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np
import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from faithful_ops.frontend import private
from faithful_ops.frontend.loops.rolling import rolled
from faithful_ops.ops.symbolic import under_a_name

Namespace = dict[str, Any]


def _is_traced(x: Any) -> bool:
    return isinstance(x, SymInt | SymFloat) or (hasattr(x, "fake_mode") and isinstance(x, Tensor))


def _to_int(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.long().item()
    # In `int(ceil(n / 32.0) * 32.0)`, torch would lose sight of the multiple, and its formulas would swell.
    factor, rest = x.node.expr.as_coeff_Mul()
    if isinstance(x, SymFloat) and type(rest).__name__ == "ToFloat" and float(factor).is_integer() and factor > 1:
        count = math.trunc(x / float(factor))
        return (under_a_name(count, least=1) if statically_known_true(count >= 1) else count) * int(factor)
    return torch.sym_int(x)


def _to_float(x: Any) -> Any:
    return torch.sym_float(x.item() if isinstance(x, Tensor) else x)


def _passing_for(plain: type, kinds: Any, call: Callable[..., Any], *bases: type, **attributes: Any) -> type:
    """A class that passes for `plain` in `isinstance` and in comparisons."""
    behaviour = {
        "__call__": lambda _, *args, **kwargs: call(*args, **kwargs),
        "__instancecheck__": lambda _, x: isinstance(x, kinds),
        "__subclasscheck__": lambda _, x: issubclass(x, plain),
        "__eq__": lambda own, x: x is own or x is plain,
        "__hash__": lambda _: hash(plain),
    }
    return type("Like", (type,), behaviour)(plain.__name__, bases, attributes)


def _number_type(plain: type, symbolic: Any, convert: Callable[[Any], Any]) -> type:
    def call(*args: Any, **kwargs: Any) -> Any:
        return convert(*args) if len(args) == 1 and not kwargs and _is_traced(*args) else plain(*args, **kwargs)

    return _passing_for(plain, plain | symbolic, call, plain, dtype=np.dtype(plain))  # NumPy takes it as a `dtype`.


def _range(*bounds: Any) -> Any:
    """A loop over a size may become a Scan. One over chunks fixes only their number."""
    is_from_zero = [type(x) for x in bounds] == [SymInt] or (
        [type(x) for x in bounds] == [int, SymInt] and not bounds[0]
    )
    if is_from_zero and (turns := rolled(bounds[-1], sys._getframe(2))):
        return turns
    if len(bounds) == 3 and [type(x) for x in bounds] == [int, SymInt, int] and bounds[2] > 1:
        start, stop, step = bounds
        return range(start, start + step * operator.index((stop - start + step - 1) // step), step)
    return range(*bounds)


def _length(x: Any) -> Any:
    return x.shape[0] if isinstance(x, Tensor) and x.ndim else len(x)


def _root(x: Any) -> Any:
    if not _is_traced(x):
        return math.sqrt(x)
    x = _to_float(x)
    with private.no_function_modes():  # A later run at plain sizes makes no such call, and must match the log.
        return torch.sym_sqrt(x)


def _in_float64(name: str) -> Callable[..., Any]:
    """torch has no symbolic form of most of `math`, so the number goes through a tensor."""

    def function(x: Any, *base: Any) -> Any:
        if not isinstance(x, SymInt | SymFloat):
            return getattr(math, name)(x, *base)
        with private.no_function_modes():
            result = getattr(torch.scalar_tensor(cast(float, x), dtype=torch.float64), name)().item()
        return result / function(*base) if base else result

    return function


_MATH = {"sqrt": _root, **{name: _in_float64(name) for name in ("log", "log2", "log10", "exp")}}
_BUILTINS = {
    "int": _number_type(int, SymInt | SymBool, _to_int),
    "float": _number_type(float, SymFloat, _to_float),
    "len": _length,
    "range": _passing_for(range, range, _range),
}
_BY_IDENTITY = {
    id(math): types.SimpleNamespace(**(vars(math) | _MATH)),
    **{id(getattr(math, name)): function for name, function in _MATH.items()},
}
NAMES = {*_BUILTINS, *_MATH} - {"range"}
_STEPPED_RANGE = re.compile(r"\brange\(.*,.*,")
_ASKS_FOR_IDENTITY = re.compile(r"\bis (not )?(int|float|range)\b")


@functools.lru_cache(1024)
def can_stand_in(path: str) -> bool:
    """Nothing can pass for `int` in `type(x) is int`."""
    return not any(map(_ASKS_FOR_IDENTITY.search, linecache.getlines(path)))


def may_be_calling_one(frame: types.FrameType) -> bool:
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    named = NAMES.intersection(frame.f_code.co_names, re.findall(r"\w+", line) if line else NAMES)
    return bool(named or _STEPPED_RANGE.search(line))


@contextlib.contextmanager
def kept_symbolic(names: Namespace) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for name, value in [(name, value) for name, value in names.items() if id(value) in _BY_IDENTITY]:
            undo.callback(names.__setitem__, name, value)
            names[name] = _BY_IDENTITY[id(value)]
        for name in (name for name in _BUILTINS if name not in names):
            undo.callback(names.pop, name)
            names[name] = _BUILTINS[name]
        yield
