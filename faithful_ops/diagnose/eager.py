"""The runs of PyTorch that a file is judged against. None of them changes the user's model or inputs."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from faithful_ops.diagnose.calls import Call, WithState
from faithful_ops.frontend import private
from faithful_ops.frontend.isolation import Convert, cloned, standing_in
from faithful_ops.onnx.graph import TORCH_HALF_TYPES


def _retyped(x: Any, real: torch.dtype) -> Any:
    if isinstance(x, torch.Tensor):
        return x.to(_retyped(x.dtype, real))
    if isinstance(x, torch.dtype):
        return real.to_complex() if x.is_complex else real if x.is_floating_point else x
    return x


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(_retyped(tensor.dtype, torch.float64), copy=True)


def in_float64(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """One call with every floating tensor and dtype widened. An op that has no float64 form gets float32."""
    args, kwargs = private.tree_map(lambda x: _retyped(x, torch.float64), (args, kwargs))
    try:
        result = function(*args, **kwargs)
    except (RuntimeError, AssertionError, TypeError):
        args, kwargs = private.tree_map(lambda x: _retyped(x, torch.float32), (args, kwargs))
        result = function(*args, **kwargs)
    return private.tree_map_only(torch.Tensor, lambda t: _retyped(t, torch.float64), result)


class _Float64(TorchFunctionMode):
    """`model.double()` is not enough: models call `.float()`, name dtypes and keep tensors in globals."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("float", "half", "bfloat16"):
            return args[0].double()
        if name == "view" and isinstance(args[-1], torch.dtype):
            raise NotImplementedError("the model reads the bits of a tensor")
        return in_float64(func, args, kwargs or {})


@contextlib.contextmanager
def float64_defaults() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


_SUMS = frozenset({"add", "radd", "iadd", "sub", "rsub", "isub", "subtract"})


class Opmath(TorchFunctionMode):
    """CPU eager rounds alpha, and the scalar of `x + s`, to a half tensor's type. This keeps them float32.

    It also takes square roots and small powers of a half tensor as it does in float32.
    """

    mattered = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").split(".")[0]
        operands = (*args, *(kwargs[key] for key in ("input", "other") if key in kwargs))
        is_power = name.strip("_") in ("pow", "ipow") and len(args) == 2 and isinstance(args[1], int | float)
        chosen = args[1] in (0.5, -0.5, 3, -2) if is_power else name.strip("_") in _SUMS
        if not chosen or len(operands) < 2 or "out" in kwargs:
            return func(*args, **kwargs)
        if not any(isinstance(x, torch.Tensor) and x.dtype in TORCH_HALF_TYPES and x.is_cpu for x in operands):
            return func(*args, **kwargs)
        if not all(isinstance(x, torch.Tensor | int | float) for x in operands):
            return func(*args, **kwargs)
        if (dtype := torch.result_type(*operands[:2])) not in TORCH_HALF_TYPES:
            return func(*args, **kwargs)
        wide_args, wide_kwargs = private.tree_map_only(
            torch.Tensor, lambda t: (t.to(dtype) if t.ndim else t).to(torch.float32, copy=True), (args, kwargs)
        )
        exact, own = func(*wide_args, **wide_kwargs).to(dtype), func(*args, **kwargs)
        self.mattered |= bool(((exact != own) & ~own.isnan()).any())
        return own.copy_(exact)


def jitter(seed: int, ulps: float) -> Convert:
    """Move each value a little, at random, so that every rounding after it falls anew."""
    generator = torch.Generator().manual_seed(seed)

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.layout != torch.strided:
            return cloned(tensor)
        size = min(ulps * torch.finfo(tensor.dtype).eps, 2.0**-8)
        shares = torch.empty(tensor.shape, dtype=torch.float32).uniform_(-size, size, generator=generator)
        moved = (tensor.detach() + tensor.detach() * shares.to(tensor.device)).to(tensor.dtype)
        # The ones of a mask stay ones.
        return moved.where(moved.isfinite() & (tensor != 1), tensor.detach())

    return convert


@contextlib.contextmanager
def running(module: torch.nn.Module, convert: Convert = cloned) -> Iterator[None]:
    with standing_in(module, convert), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield


def _call(module: torch.nn.Module, call: Call, convert: Convert, modes: Sequence[TorchFunctionMode | None]) -> Any:
    args, kwargs = private.tree_map_only(torch.Tensor, convert, (call.args, call.kwargs))
    with contextlib.ExitStack() as stack:
        for mode in filter(None, modes):
            stack.enter_context(mode)
        return module(*args, **kwargs)


def buffers_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_buffers(remove_duplicate=False))


def run(
    module: torch.nn.Module, call: Call, convert: Convert = cloned, modes: Sequence[TorchFunctionMode | None] = ()
) -> tuple[Any, bool]:
    """The model's result, and whether it drew random numbers."""
    with running(module, convert):
        before = torch.get_rng_state()
        for earlier in call.earlier:
            # The other modes watch or steer the call that is judged.
            _call(module, earlier, convert, [mode for mode in modes if isinstance(mode, Opmath | _Float64)])
        result = _call(module, call, convert, modes)
        if call.state:
            buffers = buffers_of(module)
            result = WithState(result, {name: buffers[name] for name in call.state})
        return result, not torch.equal(before, torch.get_rng_state())


def state_before(module: torch.nn.Module, call: Call, opmath: bool) -> dict[str, torch.Tensor]:
    """The state that eager starts this call from."""
    with running(module):
        for earlier in call.earlier:
            _call(module, earlier, cloned, [Opmath() if opmath else None])
        buffers = buffers_of(module)
        return {name: buffers[name] for name in call.state}


def run_in_float64(
    module: torch.nn.Module, call: Call, convert: Convert = lambda tensor: tensor, mode: TorchFunctionMode | None = None
) -> Any:
    with float64_defaults():
        return run(module, call, lambda tensor: widened(convert(tensor)), [mode, _Float64()])[0]
