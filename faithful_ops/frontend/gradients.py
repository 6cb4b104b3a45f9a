"""Tracing a model that takes gradients in its `forward`.

torch.export records calls above autograd, and so loses what autograd saves and what `torch.func` wraps. Such a model is
first traced below autograd, where its backward passes are plain ATen ops, and torch.export records a run of that graph.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from faithful_ops.frontend import private
from faithful_ops.frontend.lowering.sizes import SYMBOLIC
from faithful_ops.frontend.patching import around_forward
from faithful_ops.frontend.paths.example import weights_of

_BACKWARD = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


def takes_a_gradient(func: Any) -> bool:
    """Whether this call starts a backward pass, or stands inside a transform of `torch.func` other than `vmap`."""
    return func in _BACKWARD or any(level.key().name != "Vmap" for level in private.transforms() or ())


@contextlib.contextmanager
def outside_the_export() -> Iterator[None]:
    keys = torch.DispatchKeySet(torch.DispatchKey.PreDispatch)
    with private.without_pre_dispatch_mode(), disable_proxy_modes_tracing(), private.excluding(keys):
        yield


def _flattened(model: Any, forward: Any, args: Any, kwargs: Any) -> Any:
    inputs, results = [*weights_of(model).values(), *private.tree_leaves((args, kwargs))], list[Any]()

    def run(*_: Any) -> list[Any]:
        """The model holds these same tensors, and the tracer knows them by identity."""
        before = weights_of(model)
        returned = forward(*args, **kwargs)
        replaced = {name: x for name, x in weights_of(model).items() if x is not before.get(name)}
        results[:] = private.tree_flatten((returned, replaced))
        return [x for x in results[0] if isinstance(x, (Tensor, *SYMBOLIC))]

    # The fused kernels of attention have backward ops of their own, and no second derivative.
    with outside_the_export(), sdpa_kernel(SDPBackend.MATH):
        ports = [x if isinstance(x, Tensor | SymInt) else None for x in inputs]
        lines: dict[str, Any] = {"record_stack_traces": True} if torch.__version__ >= "2.9" else {}
        graph = make_fx(run, **lines)(*ports)
    with torch.fx.traceback.preserve_node_meta():
        again = iter(torch.fx.Interpreter(graph).run(*(x.detach() if isinstance(x, Tensor) else x for x in ports)))
    leaves = [next(again) if isinstance(x, (Tensor, *SYMBOLIC)) else x for x in results[0]]
    returned, replaced = private.tree_unflatten(leaves, results[1])
    for name, x in replaced.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, x)
    return returned


def traced_below_autograd(model: Any) -> contextlib.AbstractContextManager[None]:
    """Inside, the model's `forward` is that detour."""
    return around_forward(model, functools.partial(_flattened, model))
