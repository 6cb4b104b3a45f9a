"""Whole-graph work on onnx_ir models."""

from collections.abc import Collection

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from faithful_ops.passes.attention import mask_with_infinity
from faithful_ops.passes.constants import share_constants
from faithful_ops.passes.names import name_values, steady_metadata
from faithful_ops.passes.optimizer import optimize
from faithful_ops.passes.rounding import guard_products, lean_arithmetic
from faithful_ops.passes.runtime_faults import avoid_runtime_faults

__all__ = ["finish", "optimize"]


def finish(model: ir.Model, families: Collection[str]) -> None:
    """What follows translation, and each run of an optimiser. Running it again changes nothing."""
    if not families:
        return
    RemoveUnusedNodesPass()(model)
    if "rounding" in families:
        guard_products(model)
    elif "arithmetic" in families:
        lean_arithmetic(model)
    if "optimizer" in families or "rounding" in families:
        avoid_runtime_faults(model)
    if "math" in families:
        mask_with_infinity(model)
    if "fft" in families:
        share_constants(model)
    RemoveUnusedNodesPass()(model)
    name_values(model)
    steady_metadata(model)
