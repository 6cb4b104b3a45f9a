"""Running traced forms in place of torch's functions while the model is traced."""

from typing import Any

from torch.overrides import TorchFunctionMode

from faithful_ops.frontend import private
from faithful_ops.frontend.options import Options
from faithful_ops.onnx.context import using
from faithful_ops.registry import Entry, call_of, traced_forms


def _takes(form: Entry, args: Any, kwargs: Any) -> bool:
    try:
        call = call_of(form.function, args, kwargs)
    except TypeError:  # Another overload, a NumPy spelling such as `axis=`, or a mistake that torch will name.
        return False
    return form.when is None or bool(form.when(call))


class TraceableForms(TorchFunctionMode):
    def __init__(self, options: Options) -> None:
        super().__init__()
        self._options = options
        self._forms: dict[Any, list[Entry]] = {}
        for form in (form for form in traced_forms() if form.family in options):
            original = getattr(private, form.original) if isinstance(form.original, str) else form.original
            self._forms.setdefault(original, []).append(form)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for form in self._forms.get(func, ()):
            if _takes(form, args, kwargs):
                with using(self._options.context):
                    return form.function(*args, **kwargs)
        return func(*args, **kwargs)
