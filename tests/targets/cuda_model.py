"""A model of the CUDA provider's arithmetic with its default settings, on `onnx.reference`. It is not a CUDA result.

Each half-precision node computes in float32 and rounds once, and float32 products round their factors to TF32.
"""

import re

import numpy as np
import onnx
import torch
from onnx.reference import ops
from onnx.reference.op_run import OpRun
from torch.utils._pytree import tree_leaves

from faithful_ops.exporter.lowering.recorder import ORIGIN
from faithful_ops.ops.building.products import PRODUCT_MARK
from tests.harness import assert_matches, export, nodes, reference_runner, right_value

BFLOAT16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
# NumPy would round inside these, where a CUDA kernel keeps float32.
_OF_SEVERAL_STEPS = (
    "AveragePool", "InstanceNormalization", "LayerNormalization", "LogSoftmax", "ReduceL1", "ReduceL2",
    "ReduceMean", "ReduceSum", "Sigmoid", "Softmax", "Softplus",
)  # fmt: skip


def in_tf32(x):
    """float32 with 11 significant bits, rounded to nearest."""
    if x.dtype != np.float32:
        return x
    bits = (np.ascontiguousarray(x).view(np.uint32) + np.uint32(1 << 12)) >> 13 << 13
    return np.where(np.isfinite(x), bits.view(np.float32).reshape(x.shape), x)


_PRODUCT_OPS = re.compile(r"mm|matmul|mv|dot|linear\b|conv|einsum|attention|lstm|gru|rnn|matrix_power|recurr")


def is_models_product(node):
    """Whether the model itself asked for this product. TF32 in those is the user's choice."""
    notes = {entry.key: entry.value for entry in node.metadata_props}
    called = notes.get(ORIGIN) or notes.get("namespace", "").rpartition(": ")[2]
    return node.op_type in PRODUCTS and PRODUCT_MARK not in notes and bool(_PRODUCT_OPS.search(called))


def has_models_products(model):
    return any(map(is_models_product, nodes(model.graph)))


class Gelu(OpRun):
    """The reference has only its definition, which would round at each step."""

    op_domain = ""

    def _run(self, x, approximate="none"):
        wide = torch.tensor(x if x.dtype == np.float64 else x.astype(np.float32))
        return (torch.nn.functional.gelu(wide, approximate=approximate).numpy().astype(x.dtype),)


def _as_on_cuda(name, opset, spare_models_products):
    base = ops.load_op("", name, opset)

    def run(self, *inputs, **attributes):
        dtype = inputs[0].dtype
        if name in PRODUCTS and not (spare_models_products and is_models_product(self.onnx_node)):
            inputs = (*map(in_tf32, inputs[:2]), *inputs[2:])
        if dtype not in (np.float16, BFLOAT16):
            return base._run(self, *inputs, **attributes)
        wide = (x.astype(np.float32) if x is not None and x.dtype == dtype else x for x in inputs)
        result, *others = base._run(self, *wide, **attributes)
        return (result.astype(dtype), *others)

    return type(name, (base,), {"op_domain": "", "op_schema": onnx.defs.get_schema(name, opset), "_run": run})


def cuda_model(model, spare_models_products=False):
    """A function from the model's inputs to its outputs, as torch tensors."""
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    names = [name for name in (*PRODUCTS, *_OF_SEVERAL_STEPS) if onnx.defs.has(name, opset)]
    return reference_runner(model, [Gelu, *(_as_on_cuda(name, opset, spare_models_products) for name in names)])


def check_modelled(case):
    """Export a row for CUDA, and hold the modelled result to the row's own bound. Returns the file."""
    model = export(case.fn, case.args, case.dynamic, **case.options | {"target": "cuda"})
    run = cuda_model(model)
    for args in (case.args, *case.more):
        assert_matches(run(tree_leaves(args)), right_value(case, args), case.tol)
    return model
