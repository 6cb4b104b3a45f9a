"""Running traced forms in place of torch's functions while the model is traced."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from faithful_ops.frontend import private
from faithful_ops.frontend.options import Options
from faithful_ops.frontend.size_tensors import SizeTensors
from faithful_ops.onnx.context import using
from faithful_ops.ops.quantized.tensors import on_quantized, takes_quantized
from faithful_ops.registry import Entry, call_of, traced_forms


def _takes(form: Entry, args: Any, kwargs: Any) -> bool:
    try:
        call = call_of(form.function, args, kwargs)
    except TypeError:  # Another overload, a NumPy spelling such as `axis=`, or a mistake that torch will name.
        return False
    return form.when is None or bool(form.when(call))


def _name_of_op(func: Any) -> str | None:
    return str(func) if isinstance(func, private.OpOverloadPacket) else None


class _NoDerivativeError(Exception):
    pass


class _Differentiable(TorchFunctionMode):
    """Our own ops have no derivatives, so autograd would silently stop at them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if str(func).startswith("faithful_ops."):
            tensors = [x for x in private.tree_leaves(args) if isinstance(x, torch.Tensor)]
            if private.transforms() or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
                raise _NoDerivativeError
        return func(*args, **(kwargs or {}))


class TraceableForms(TorchFunctionMode):
    def __init__(
        self, options: Options, see_call: Callable[[Any], None] = lambda _: None, has_gradients: bool = False
    ) -> None:
        super().__init__()
        self._options, self._see_call = options, see_call
        self._around = _Differentiable if has_gradients else contextlib.nullcontext
        self._sizes = SizeTensors()
        self._forms: dict[Any, list[Entry]] = {}
        for form in (form for form in traced_forms() if form.family in options):
            is_private = isinstance(form.original, str) and "." not in form.original
            original = getattr(private, form.original) if is_private else form.original
            self._forms.setdefault(original, []).append(form)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return self._run(func, args, kwargs)
        self._see_call(func)
        if takes_quantized(args, kwargs):
            return on_quantized(self._run, func, args, kwargs)
        args, kwargs = self._sizes.as_sizes(func, args, kwargs)
        result = self._run(func, args, kwargs)
        if "arguments" in self._options:
            self._sizes.see(func, args, kwargs, result)
        return result

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        # Another library's op may not exist yet, and so goes by a name such as "torchvision.nms".
        for form in self._forms.get(func) or self._forms.get(_name_of_op(func), []):
            if _takes(form, args, kwargs):
                with contextlib.suppress(_NoDerivativeError), self._around(), using(self._options.context):
                    return form.function(*args, **kwargs)
        return func(*args, **kwargs)
