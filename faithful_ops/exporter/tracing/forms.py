"""Traced forms: what runs in place of a torch function while the model is traced.

A decomposition starts from the traced graph. A form is for a function that does its harm before then, by fixing a
symbolic size or by reading a tensor's values.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.overrides import TorchFunctionMode

from faithful_ops.catalogue import FAMILIES, Condition, Function, call_of
from faithful_ops.exporter.options import Options


@dataclass(frozen=True)
class _Form:
    function: Callable[..., Any]
    family: str
    when: Condition | None


_FORMS: dict[Any, list[_Form]] = {}


def traced_as(*originals: Any, family: str, when: Condition | None = None) -> Callable[[Function], Function]:
    """Trace this function in place of `originals`. It must take every argument that they take."""
    if family not in FAMILIES:
        raise ValueError(f"The family {family!r} is none of {', '.join(FAMILIES)}.")

    def enter(function: Function) -> Function:
        for original in originals:
            _FORMS.setdefault(original, []).append(_Form(function, family, when))
        return function

    return enter


class TraceableForms(TorchFunctionMode):
    def __init__(self, options: Options) -> None:
        super().__init__()
        self._options = options

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for form in _FORMS.get(func, ()):
            if form.family in self._options and (form.when is None or form.when(call_of(form.function, args, kwargs))):
                return form.function(*args, **kwargs)
        return func(*args, **kwargs)
