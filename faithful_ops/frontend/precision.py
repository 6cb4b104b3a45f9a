"""Wrappers that make any op's translation, ours or the stock one, keep eager's precision."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import OnnxFunction, evaluator

from faithful_ops.frontend import private
from faithful_ops.onnx.editing import IDENTITIES, constant_of
from faithful_ops.onnx.graph import DOUBLE, FLOAT, HALF_TYPES, cast, const, onnx_type, op
from faithful_ops.onnx.precision.rounding import needs_no_widening
from faithful_ops.onnx.target import Target

Translation = Callable[..., Any]


class _Intercepting:
    """An evaluator that gives each ONNX op to `handle(emit, schema, args, kwargs)`."""

    def __init__(self, handle: Callable[..., Any]) -> None:
        inner: Any = evaluator.default()
        self._inner, self.eval = inner, functools.partial(handle, inner.eval)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def run(self, translate: Translation, args: Any, kwargs: Any) -> Any:
        with evaluator.default_as(self):
            return translate(*args, **kwargs)


def _exact(x: Any) -> Any:
    if isinstance(x, ir.Value):
        attributes = node.attributes if (node := x.producer()) is not None else {}
        literal = attributes.get("value_float") or attributes.get("value_floats")
        return x.meta.get("exact", x) if literal is None else const(literal.value, DOUBLE)
    items = x if isinstance(x, list | tuple) else [x]
    return const(x, DOUBLE) if items and all(isinstance(item, float) for item in items) else x


def _cast_exactly(emit: Callable[..., Any], schema: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """A Cast of a Python float gets all its 53 bits."""
    is_cast = schema.name in ("Cast", "CastLike") and args
    return emit(schema, [_exact(args[0]), *args[1:]] if is_cast else args, kwargs)


def _may_be_dropped(x: Any, identity: float) -> bool:
    """Whether x may be a float that the stock optimiser takes for the identity. A weight's value is not known yet."""
    if not isinstance(x, ir.Value) or x.dtype is None or not x.dtype.is_floating_point():
        return False
    source: Any = x
    while (node := source.producer()) is not None and node.op_type in ("Cast", "CastLike", "Identity"):
        source = node.inputs[0]
    if (known := constant_of(source, most=1)) is None:
        return not identity and source.shape == () and node is None
    return known.size == 1 and 0 < abs(float(known.item()) - identity) <= 2e-5


def _keep_constants(emit: Callable[..., Any], schema: Any, args: Sequence[Any], kwargs: Any) -> Any:
    sides = () if schema.name not in IDENTITIES else (1, 0) if schema.name in ("Add", "Mul") else (1,)
    side = next((side for side in sides if _may_be_dropped(args[side], IDENTITIES[schema.name])), None)
    if side is None:
        return emit(schema, args, kwargs)
    x, constant = args[1 - side], args[side]
    if IDENTITIES[schema.name]:
        return op.Neg(emit(schema, [x, op.Neg(constant)], kwargs))
    return op.Sum(x, constant if schema.name == "Add" else op.Neg(constant))


def with_lasting_constants(translate: Translation) -> Translation:
    """The stock optimiser drops `x + 1e-8` and `x * 1.000001`. It keeps them as a Sum, and as `-(x * -c)`."""
    return lambda *args, **kwargs: _Intercepting(_keep_constants).run(translate, args, kwargs)


class _NegativeZero(float):
    """torch keeps the constants that it makes in a dict, in which a plain -0.0 would be taken for 0.0."""

    def __hash__(self) -> int:
        return 1


def with_signed_zeros(translate: Translation, scalars: Sequence[Any]) -> Translation:
    def is_negative_zero(x: Any) -> bool:
        return isinstance(x, float) and x == 0 and math.copysign(1, x) < 0

    def signed(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = private.tree_map(lambda x: _NegativeZero(x) if is_negative_zero(x) else x, (args, kwargs))
        return translate(*args, **kwargs)

    return signed if any(map(is_negative_zero, scalars)) else translate


def _python_body(translate: Translation) -> Translation:
    """A compiled function takes its scalars as float32. Without control flow, its source can be traced instead."""
    if not isinstance(translate, OnnxFunction):
        return translate
    branches = any(node.op_type in ("If", "Loop") for node in translate.function_ir)
    return translate if branches else translate.function


def with_exact_scalars(translate: Translation, tensors: Sequence[torch.Tensor]) -> Translation:
    """torchlib casts a Python float to a tensor's type, and onnxscript makes it float32 on the way."""
    if not any(onnx_type(tensor.dtype) == DOUBLE for tensor in tensors):
        return translate

    def exact(*args: Any, **kwargs: Any) -> Any:
        has_float = any(isinstance(x, float) for x in (*args, *kwargs.values()))
        return _Intercepting(_cast_exactly).run(_python_body(translate) if has_float else translate, args, kwargs)

    return exact


def _is_half(x: Any) -> bool:
    return isinstance(x, ir.Value) and isinstance(x.type, ir.TensorType) and x.dtype in HALF_TYPES


def _widened(args: Any, kwargs: dict[str, Any]) -> Any:
    asked = kwargs.get("dtype")
    if asked in HALF_TYPES and args and isinstance(first := args[0], ir.Value) and first.dtype in (FLOAT, DOUBLE):
        # As in `sum(x, dtype=half)`, which rounds x before it adds.
        args = (cast(cast(first, FLOAT), asked), *args[1:])
    args, kwargs = private.tree_map_only(ir.Value, lambda x: cast(x, FLOAT) if _is_half(x) else x, (args, kwargs))
    return private.tree_map_only(ir.DataType, lambda dtype: FLOAT if dtype in HALF_TYPES else dtype, (args, kwargs))


def _has_half(tensors: Sequence[torch.Tensor]) -> bool:
    return any(onnx_type(tensor.dtype) in HALF_TYPES for tensor in tensors)


def in_float32(translate: Translation, results: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> Translation:
    """Compute a half-precision op in float32, between explicit casts, so that it is rounded once."""
    if not _has_half([*results, *inputs]):
        return translate
    result_types = [onnx_type(tensor.dtype) for tensor in results]

    def rounded_once(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _widened(args, kwargs)
        result = translate(*args, **kwargs)
        values = list(result) if isinstance(result, Sequence) else [result]
        if len(values) == 1 and _is_sequence(values[0]):
            return [op.Cast(op.SequenceAt(values[0], const(i)), to=dtype) for i, dtype in enumerate(result_types)]
        values = [
            op.Cast(x, to=dtype) if dtype in HALF_TYPES else x for x, dtype in zip(values, result_types, strict=False)
        ] or values
        return values if isinstance(result, Sequence) else values[0]

    return rounded_once


def with_one_rounding(
    translate: Translation, results: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], target: Target
) -> Translation:
    """`in_float32` for a stock translation, unless it only moves data. It has no entry to say so, so it is tried."""
    if not _has_half([*results, *inputs]):
        return translate
    widened = in_float32(translate, results, inputs)

    def as_needed(*args: Any, **kwargs: Any) -> Any:
        if halves := [leaf for leaf in private.tree_leaves((args, kwargs)) if _is_half(leaf)]:
            # The nodes of an attempt that is not kept have no consumer, and are removed later.
            attempt = translate(*args, **kwargs)
            pairs = zip(private.tree_leaves(attempt), results, strict=False)
            if needs_no_widening(halves, [x for x, result in pairs if _has_half([result])], target):
                return attempt
        return widened(*args, **kwargs)

    return as_needed


def _is_sequence(x: ir.Value) -> bool:
    return (node := x.producer()) is not None and node.op_type in ("SplitToSequence", "SequenceConstruct")
