"""Quantised tensors, which torch cannot trace.

In their place the model gets float tensors of the same values, and each of those carries its grid. An op on one is the
float op, whose result is rounded to a grid again. That is how eager defines it, and it is the pattern that runtimes
turn into integer kernels.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from faithful_ops.frontend import private
from faithful_ops.onnx.context import RefusedError
from faithful_ops.registry import traced_as

_GRID = "faithful_ops_grid"
_STORED = {torch.quint8: torch.uint8, torch.qint8: torch.int8, torch.qint32: torch.int32}


def as_number_tensor(x: float | Tensor, dtype: torch.dtype) -> Tensor:
    return x.reshape(()).to(dtype) if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=dtype)


@dataclass(frozen=True, eq=False)
class Grid:
    """The values `scale * (k - zero_point)`, for each integer k that the type holds."""

    scale: Any
    zero_point: Any
    dtype: torch.dtype

    @property
    def limits(self) -> torch.iinfo:
        return torch.iinfo(_STORED[self.dtype])

    def rounded(self, x: Tensor, step: Any = None, shifts_first: bool = False) -> Tensor:
        """x on this grid. With `step`, the integers then stand for multiples of that."""
        scale, zero_point = as_number_tensor(self.scale, torch.float32), as_number_tensor(self.zero_point, torch.int32)
        step = scale if step is None else as_number_tensor(step, torch.float32)
        low, high = self.limits.min, self.limits.max
        return torch.ops.faithful_ops.rounded(x, scale, zero_point, 0, low, high, step, shifts_first)

    def carried_by(self, x: Tensor) -> Tensor:
        setattr(x, _GRID, self)
        return x

    def holding(self, x: Tensor) -> Tensor:
        return self.carried_by(self.rounded(x))


def grid_of(x: Any) -> Grid:
    if not isinstance(x, Tensor) or _GRID not in vars(x):
        raise RefusedError("it takes a quantised tensor, and got a float one", "put a QuantStub before it")
    return vars(x)[_GRID]


def _operands(args: Any, kwargs: Any) -> list[Tensor]:
    leaves = (x for arg in (*args, *kwargs.values()) for x in (arg if isinstance(arg, list | tuple) else (arg,)))
    return [x for x in leaves if isinstance(x, Tensor) and _GRID in vars(x)]


def takes_quantized(args: Any, kwargs: Any) -> bool:
    return bool(_operands(args, kwargs))


@traced_as(torch.quantize_per_tensor, family="quantized", when=lambda call: isinstance(call.input, Tensor))
def _quantize(input: Tensor, scale: Any, zero_point: Any, dtype: torch.dtype) -> Tensor:
    if dtype not in _STORED or input.dtype != torch.float32:
        refusal = RefusedError(f"it turns {input.dtype} into {dtype}", "go from float32 to quint8, qint8 or qint32")
        raise refusal.at("quantize_per_tensor", None)
    grid = Grid(scale, zero_point, dtype)
    # Only FBGEMM adds the zero point before it rounds, and only to bytes.
    shifts_first = "fbgemm" in torch.backends.quantized.supported_engines and dtype != torch.qint32
    return grid.carried_by(grid.rounded(input, shifts_first=shifts_first))


def _integers(x: Tensor, grid: Grid) -> Tensor:
    return (grid.rounded(x, step=1.0) + as_number_tensor(grid.zero_point, torch.float32)).to(_STORED[grid.dtype])


def _item(x: Any) -> Any:
    return x.item() if isinstance(x, Tensor) else x


_READINGS: dict[str, Callable[[Tensor, Grid], Any]] = {
    "dequantize": lambda x, grid: x.clone(),
    "int_repr": _integers,
    "is_quantized": lambda x, grid: True,
    "is_floating_point": lambda x, grid: False,
    "dtype": lambda x, grid: grid.dtype,
    "qscheme": lambda x, grid: torch.per_tensor_affine,
    "q_scale": lambda x, grid: _item(grid.scale),
    "q_zero_point": lambda x, grid: _item(grid.zero_point),
}
_KEEP_THE_GRID = frozenset(
    """
    view view_as reshape reshape_as flatten unflatten squeeze unsqueeze permute transpose swapaxes movedim t T mT expand
    expand_as repeat contiguous clone detach data cpu getitem select narrow chunk split unbind index_select gather flip
    pixel_shuffle pixel_unshuffle channel_shuffle cat concat concatenate stack pad masked_fill dropout dropout1d
    dropout2d dropout3d max_pool1d max_pool2d max_pool3d max min topk sort relu relu6 hardtanh clamp clip threshold
    leaky_relu gelu std
    """.split()  # noqa: SIM905
)
AVERAGES = ("avg_pool", "adaptive_avg_pool", "mean", "interpolate", "upsample")
_OWN_GRIDS = {"sigmoid": (2.0**-8, 0), "hardsigmoid": (2.0**-8, 0), "tanh": (2.0**-7, 128)}
"""The scale, and how far the zero point is above the type's least integer."""


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name == "__get__" else name.partition(".")[0]


def _on_floats(results: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    return private.tree_map_only(Tensor, lambda x: convert(x) if x.is_floating_point() else x, results)


def _shifts_first(name: str, x: Tensor) -> bool:
    """Whether eager adds the zero point before it rounds this average, on a tensor that a quantised layer gave."""
    if torch.backends.quantized.engine == "qnnpack":
        return name.startswith(("interpolate", "upsample"))
    # Its vectorised pool takes 32 channels at a time.
    return not (name.startswith("avg_pool") and x.ndim > 3 and statically_known_true(x.shape[1] >= 32))


def on_quantized(run: Callable[..., Any], func: Any, args: Any, kwargs: Any) -> Any:
    """A call that has a quantised argument. `run(func, args, kwargs)` makes it on the floats."""
    spelt, first = name_of(func), _operands(args, kwargs)[0]
    name, grid = spelt.strip("_"), grid_of(first)
    if name in _READINGS:
        return _READINGS[name](first, grid)
    if str(func).startswith(("quantized.", "faithful_ops.")):
        return run(func, args, kwargs)
    is_average = name.startswith(AVERAGES)
    if not (is_average or name in _KEEP_THE_GRID or name in _OWN_GRIDS):
        result = run(func, args, kwargs)
        if name == "setitem" or any(
            isinstance(x, Tensor) and x.is_floating_point() for x in private.tree_leaves(result)
        ):
            way_out = "put a DeQuantStub before it, and a QuantStub after it"
            raise RefusedError("it has no translation for a quantised tensor", way_out).at(name, None)
        return result
    if is_average:
        # In whole steps the sums are exact, so the many ties go the way that eager's do.
        steps = grid.rounded(first, step=1.0)
        args, kwargs = private.tree_map_only(Tensor, lambda x: steps if x is first else x, (args, kwargs))
        shift = as_number_tensor(grid.zero_point if _shifts_first(name, first) else 0, torch.float32)
        means = (run(func, args, kwargs) + shift).round() - shift
        return grid.carried_by(replace(grid, scale=1.0).rounded(means, step=grid.scale))
    if name in _OWN_GRIDS:
        scale, above = _OWN_GRIDS[name]
        grid = Grid(scale, grid.limits.min + above, grid.dtype)
    if not (kwargs.get("inplace") or spelt == f"{name}_"):
        return _on_floats(run(func, args, kwargs), grid.holding)
    return written(first, grid.holding(run(func, (first.clone(), *args[1:]), kwargs)))


def written(x: Tensor, result: Tensor) -> Tensor:
    """For an op in place. The model goes on with the result itself, so the copy is dropped unless x is read again."""
    grid_of(result).carried_by(x.copy_(result))
    return result
