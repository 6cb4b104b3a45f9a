"""Traced forms: what runs in place of a torch function while the model is traced.

A decomposition starts from the traced graph. A form is for a function that does its harm before then, by fixing a
symbolic size or by reading a tensor's values.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from faithful_ops import private
from faithful_ops.catalogue import FAMILIES, Call, Condition, Function, call_of
from faithful_ops.context import using
from faithful_ops.exporter.options import Options


@dataclass(frozen=True)
class _Form:
    function: Callable[..., Any]
    family: str
    when: Condition | None


_FORMS: dict[Any, list[_Form]] = {}


def traced_as(*originals: Any, family: str, when: Condition | None = None) -> Callable[[Function], Function]:
    """Trace this function in place of `originals`. A call that does not fit its signature is left to torch.

    An original that is private to torch is given by its name in private.py.
    """
    if family not in FAMILIES:
        raise ValueError(f"The family {family!r} is none of {', '.join(FAMILIES)}.")

    def enter(function: Function) -> Function:
        for original in originals:
            _FORMS.setdefault(original, []).append(_Form(function, family, when))
        return function

    return enter


def has_symbolic_number(call: Call) -> bool:
    """Some argument is a size, or was computed from one."""
    return any(isinstance(x, torch.SymInt | torch.SymFloat) for x in private.tree_leaves(list(vars(call).values())))


def _takes(form: _Form, args: Any, kwargs: Any) -> bool:
    try:
        call = call_of(form.function, args, kwargs)
    except TypeError:  # Another overload, a NumPy spelling such as `axis=`, or a mistake that torch will name.
        return False
    return form.when is None or bool(form.when(call))


class TraceableForms(TorchFunctionMode):
    def __init__(self, options: Options) -> None:
        super().__init__()
        self._options = options
        self._forms = {getattr(private, x) if isinstance(x, str) else x: forms for x, forms in _FORMS.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for form in self._forms.get(func, ()):
            if form.family in self._options and _takes(form, args, kwargs):
                with using(self._options.context):
                    return form.function(*args, **kwargs)
        return func(*args, **kwargs)
