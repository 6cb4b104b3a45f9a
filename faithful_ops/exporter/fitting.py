"""What the traced model tells about its target, and the warnings when the two do not suit each other."""

import functools
import warnings
from dataclasses import dataclass

import onnx_ir as ir
import torch

from faithful_ops.exporter.nodes import graph_modules, tensors_in
from faithful_ops.ops.building.products import PRODUCT_MARK, UNSPLIT
from faithful_ops.passes.editing import all_nodes
from faithful_ops.passes.float64 import MODEL_HAS_FLOAT64
from faithful_ops.targets import TARGETS, Fault, Target


@dataclass(frozen=True)
class Traced:
    """The model's own tensors, before any decomposition has added others."""

    devices: frozenset[str]
    has_float64: bool

    @classmethod
    def of(cls, program: torch.export.ExportedProgram) -> "Traced":
        tensors = [x for module in graph_modules(program) for x in tensors_in(list(module.graph.nodes))]
        return cls(frozenset(x.device.type for x in tensors), any(x.dtype.to_real() == torch.float64 for x in tensors))

    def hand_over(self, model: ir.Model, target: Target) -> None:
        """Tell the passes, and warn the user."""
        model.meta[MODEL_HAS_FLOAT64] = self.has_float64
        if self.has_float64 and not target.has_type(ir.DataType.DOUBLE):
            warnings.warn(
                f'The model has float64 tensors, which target="{target.name}" lacks. They stay in the file, and the '
                "runtime will compute them in float32 or on another device. Convert the model with `.float()`.",
                stacklevel=2,
            )
        # A target that is named after a type of device is the one made for it.
        for suited in (TARGETS[device] for device in self.devices if device in TARGETS):
            unsplit = (node.metadata_props.get(PRODUCT_MARK) == UNSPLIT for node in all_nodes(model))
            if suited is not target and Fault.PRODUCTS_IN_TF32 in suited.faults and any(unsplit):
                warn_of_tf32_once(suited.name)


@functools.cache
def warn_of_tf32_once(device: str) -> None:
    warnings.warn(
        f"The model is on {device}, but its file is made for another target. It holds float32 matrix products of "
        "faithful_ops's own, as in an FFT, which that device rounds to TF32 by default: expect errors near 3e-4. "
        f'Export with target="{device}", or run the file with the provider option use_tf32=0.',
        stacklevel=3,
    )
