"""Ops on integers and booleans, in the types for which ONNX does not define them or runtimes lack them."""

from typing import Any

import torch
from torch import Tensor

from faithful_ops.frontend import private
from faithful_ops.onnx.context import context
from faithful_ops.ops.entries import arguments_decomposition, missing
from faithful_ops.ops.tensors import comparable
from faithful_ops.registry import Call, decomposition

_SHORT = (torch.uint8, torch.int8, torch.int16)
_NO_RELU = (torch.uint8, torch.int16, torch.int64)
_FIXES = "the file does not load for some integer types"


def _is_whole(call: Call) -> bool:
    return not call.self.is_floating_point()


@missing("floor ceil round", fixes=_FIXES, bound="exact", when=_is_whole)
def rounded_integers(self: Tensor) -> Tensor:
    return self.clone()


@missing("isnan", fixes=_FIXES, bound="exact", when=_is_whole)
def never_nan(self: Tensor) -> Tensor:
    return torch.zeros_like(self, dtype=torch.bool)


@missing("relu", fixes=_FIXES, bound="exact", when=lambda call: call.self.dtype in _NO_RELU)
def integer_relu(self: Tensor) -> Tensor:
    return (self * (self > 0)) if self.dtype.is_signed else self.clone()


# The types that each op lacks, and the position of an argument that is a mask and stays one.
_LACKING = {
    **dict.fromkeys(("aten::where.self", "aten::masked_fill.Scalar"), (torch.bool, torch.int8, torch.int16)),
    **dict.fromkeys(("aten::max.dim", "aten::min.dim", "aten::sort"), (torch.bool,)),
    **dict.fromkeys(("aten::tril", "aten::triu", "aten::matmul", "aten::mm", "aten::bmm"), _SHORT),
    "aten::einsum": (torch.bool, *_SHORT),
    "aten::neg": (torch.uint8, torch.int16),
}
_MASKS = {"aten::where.self": 0, "aten::masked_fill.Scalar": 1}


def _lacks_the_type(call: Call) -> bool:
    name = context().op.name()
    values = private.tree_leaves([x for i, x in enumerate(call.args) if i != _MASKS.get(name)])
    types = {x.dtype for x in values if isinstance(x, Tensor)}
    return (len(types) == 1 and types <= set(_LACKING[name])) or (name == "aten::einsum" and len(types) > 1)


@decomposition(*_LACKING, family="arguments", fixes=_FIXES, bound="exact", when=_lacks_the_type)
def in_a_wider_type(*args: Any, **kwargs: Any) -> Any:
    """Casting back wraps a result around, as the short type's own arithmetic does."""
    op, types = context().op, iter([result.dtype for result in context().traced_results()])
    mask = _MASKS.get(op.name())
    dtype = torch.promote_types(context().result_dtype, torch.int32)
    wide = (x if i == mask else private.tree_map_only(Tensor, lambda y: y.to(dtype), x) for i, x in enumerate(args))
    return private.tree_map(lambda x: x.to(next(types)), op(*wide, **kwargs))


@arguments_decomposition(
    "stack",
    fixes="tensors of different types do not load",
    bound="exact",
    when=lambda call: len({x.dtype for x in call.tensors}) > 1,
    takes_half=True,
)
def stack_in_one_type(tensors: list[Tensor], dim: int = 0) -> Tensor:
    return torch.stack([x.to(context().result_dtype) for x in tensors], dim)


def _has_bound_past_its_type(call: Call) -> bool:
    x, *rest = private.tree_leaves([call.args, call.kwargs])
    limits = torch.iinfo(x.dtype) if x.dtype in (*_SHORT, torch.int32) else None
    are_whole = all(type(bound) is int or bound is None for bound in rest)
    return limits is not None and are_whole and any(not limits.min <= (bound or 0) <= limits.max for bound in rest)


# Newer torch takes a bound past the type's range for no bound. Older torch wraps a negative one around.
_BOUNDS_SATURATE = not torch.zeros((), dtype=torch.uint8, device="cpu").clamp(min=-1)


@arguments_decomposition(
    "clamp clamp_min clamp_max hardtanh",
    fixes="a bound past an integer type's range wraps around, whatever eager does with it",
    bound="exact",
    when=_has_bound_past_its_type,
)
def clamp_within_type(*args: Any, **kwargs: Any) -> Any:
    limits = torch.iinfo(args[0].dtype)

    def fitted(bound: int) -> int:
        wrapped = (bound - limits.min) % 2**limits.bits + limits.min
        return min(max(bound, limits.min), limits.max) if _BOUNDS_SATURATE else wrapped

    args, kwargs = private.tree_map_only(int, fitted, (args, kwargs))
    return context().op(*args, **kwargs)


@arguments_decomposition(
    "isclose",
    fixes="the tolerances are cut to whole numbers, and the difference can wrap around",
    bound="exact",
    when=_is_whole,
)
def whole_numbers_are_close(
    self: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Eager measures the distance in the default floating type."""
    is_equal = comparable(self) == comparable(other)
    if rtol == atol == 0:
        return is_equal
    a, b = (x.to(torch.get_default_dtype()) for x in (self, other))
    return is_equal | ((a - b).abs() <= atol + (rtol * b).abs())


@missing("__lshift__.Tensor __rshift__.Tensor", bound="exact")
def shift_by_tensor(self: Tensor, other: Tensor) -> Tensor:
    shift = torch.bitwise_left_shift if "lshift" in context().op.name() else torch.bitwise_right_shift
    return shift(self.to(context().result_dtype), other.to(context().result_dtype))
