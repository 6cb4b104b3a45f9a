"""Mending the types that torch gives to a program's outputs and weights."""

from typing import Any

import onnx_ir as ir
import torch


def keep_output_casts(program: torch.export.ExportedProgram) -> None:
    """Type promotion casts a half-precision output back, but the signature still names the float32 value."""
    outputs = next(iter(reversed(program.graph.nodes))).args[0]
    for spec, node in zip(program.graph_signature.output_specs, outputs, strict=True):
        if isinstance(node, torch.fx.Node) and node.all_input_nodes:
            wide = node.all_input_nodes[0]
            if wide.name == spec.arg.name:
                wide.name, node.name = node.name, wide.name
    program.graph_module.recompile()


def store_weights_as_pairs(model: ir.Model) -> None:
    """torch 2.7 leaves a complex weight complex."""
    for value in model.graph.initializers.values():
        tensor: Any = value.const_value
        if tensor is not None and tensor.dtype in (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128):
            value.const_value = type(tensor)(torch.view_as_real(tensor.raw), name=tensor.name)
