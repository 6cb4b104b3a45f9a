"""What a file does with input on which eager raises: it fails the run, or on a GPU it may give NaN."""

from collections.abc import Callable

import onnx_ir as ir

from faithful_ops.onnx.context import target_suffers
from faithful_ops.onnx.graph import BOOL, FLOAT, INT32, INT64, const, node_of, op
from faithful_ops.onnx.marks import CHECK_MARK, LARGEST_INT32, NARROW_INTEGERS_RULE
from faithful_ops.onnx.target import Fault
from faithful_ops.onnx.terms import as_term


def named(value: ir.Value, rule: str) -> ir.Value:
    """Mark the node of a check. Its name is the one text of ours that a runtime's error quotes."""
    node = node_of(value)
    node.name = node.metadata_props[CHECK_MARK] = rule
    return value


def require(ok: ir.Value, rule: str) -> ir.Value:
    """A scalar INT64 zero whose computation fails, naming `rule`, unless all of `ok` is true.

    The check runs only if the result depends on the zero. If `ok` depends on data, a GPU must report it to the host.
    """
    return require_zero((~as_term(ok, BOOL)).to(INT32).largest(0).to(INT64).value, rule)


def require_zero(count: ir.Value, rule: str, result: int = 0) -> ir.Value:
    """The same check for one integer that cannot be negative and must be 0. `result` comes back in its shape.

    ONNX has no assertion, but a runtime refuses to reshape one item into more.
    The Gather hides the result from optimisers.
    """
    if target_suffers(Fault.RESHAPE_TO_A_VECTOR_NEVER_FAILS):
        checked = op.ScatterElements(const([result]), op.Reshape(count, [1]), const([result]))
    else:
        checked = op.Reshape(const([result]), op.Add(count, const([1])))
    return op.Gather(named(checked, rule), count)


def within_32_bits(result: ir.Value, estimate: Callable[[], ir.Value]) -> ir.Value:
    """An int64 result. If the target would cut it, the run fails. `estimate()` is the same result in float32."""
    if not target_suffers(Fault.INT64_HAS_32_BITS):
        return result
    return op.Add(result, require(op.Less(op.Abs(estimate()), const(LARGEST_INT32, FLOAT)), NARROW_INTEGERS_RULE))


def nan_unless(ok: ir.Value, dtype: ir.DataType) -> ir.Value:
    """0 where `ok` is true, and NaN elsewhere. Subtracting it changes no good result, not even a zero's sign."""
    # A quantiser would fail on a constant NaN.
    return op.Div(const(0, dtype), op.Cast(ok, to=dtype))


def zero_if_reported(fails: ir.Value, rule: str, dtype: ir.DataType) -> ir.Value:
    """Zeros, from a Gather that is out of range where `fails` is true.

    A CPU then fails the run. A GPU lets it pass and so need not wait, but the caller must spoil the results.
    """
    return named(op.Gather(const([0], dtype), op.Cast(fails, to=INT32)), rule)


def zero_or_nan(fails: ir.Value, rule: str, dtype: ir.DataType) -> ir.Value:
    """Zeros. Where `fails` is true, either the run fails or they are NaN."""
    return op.Add(zero_if_reported(fails, rule, dtype), nan_unless(op.Not(fails), dtype))
