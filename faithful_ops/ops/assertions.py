"""The checks that eager makes on a tensor's values, which tracing cannot follow."""

from collections.abc import Callable

import onnx_ir as ir
import torch

from faithful_ops.onnx.checks import require
from faithful_ops.onnx.graph import dtype_of, op
from faithful_ops.registry import Function, kernel, own_op


def _kernel_of(*families: str) -> Callable[[Function], Function]:
    """Each family whose traced forms call the op must be able to translate it alone."""

    def enter(function: Function) -> Function:
        for family in families:
            kernel("faithful_ops::provided", family=family, fixes="eager's check is lost", bound="exact")(function)
        return function

    return enter


@own_op("provided(Tensor x, Tensor ok, str rule) -> Tensor", eager=lambda x, ok, rule: x.clone())
def _traced_provided(x: torch.Tensor, ok: torch.Tensor, rule: str) -> torch.Tensor:
    return x.new_empty(x.shape)


@_kernel_of("complex", "arguments", "guards", "missing")
def provided(x: ir.Value, ok: ir.Value, rule: str) -> ir.Value:
    """The numbers x themselves. The run fails and names the rule, as eager does, unless all of `ok` is true."""
    return op.Sub(x, op.Cast(require(ok, rule), to=dtype_of(x)))
