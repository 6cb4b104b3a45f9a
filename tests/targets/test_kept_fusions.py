"""The fusions that users run next find their patterns in our file. benchmarks/fusions.py counts them in real models."""

import collections

import onnx
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from onnxruntime.transformers.fusion_group_norm import FusionGroupNorm
from onnxruntime.transformers.onnx_model import OnnxModel
from onnxscript.rewriter.ort_fusions import optimize_for_ort
from torch import nn, randn

from tests.harness import ANY, U, accurate, assert_matches, check, export, exported, op_types
from tests.targets.cuda_model import cuda_model
from tests.targets.table import check_default_on_webgpu


class Block(nn.Module):
    """An RMS norm as Llama writes it, attention, and a layer with a GELU."""

    def __init__(self):
        super().__init__()
        self.weight, self.layer = nn.Parameter(randn(16)), nn.Linear(16, 16)

    def forward(self, x):
        wide = x.float()
        x = self.weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)
        heads = x.unflatten(-1, (2, 8)).transpose(1, 2)
        return F.gelu(self.layer(F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)))


def fused_ops(model):
    return collections.Counter(node.op_type for node in optimize_for_ort(ir.from_proto(model))[0].graph)


@pytest.mark.parametrize(
    ("dtype", "target", "opset", "norm"),
    [
        (torch.float32, "cpu", 20, "SimplifiedLayerNormalization"),
        (torch.float16, "cuda", 18, "SimplifiedLayerNormalization"),
        (torch.float16, "cuda", 23, "RMSNormalization"),
    ],
)
def test_a_transformer_keeps_its_fusions(dtype, target, opset, norm):
    if opset > 20 and torch.__version__ < "2.9":
        pytest.skip("torch has no translations for this opset")
    torch.manual_seed(0)
    block, x = Block().to(dtype).eval(), randn(2, 5, 16).to(dtype)
    model = export(block, (x,), ({0: ANY, 1: ANY},), opset=opset, target=target)
    with torch.no_grad():
        # The longest path has eight roundings.
        assert_matches(cuda_model(model, spare_models_products=True)([x]), block(x), 8 * U[dtype])
    found = fused_ops(model)
    assert found[norm] == found["BiasGelu"] == 1


def group_norm():
    norm = nn.GroupNorm(2, 8).eval()
    norm.weight.data, norm.bias.data = randn(8), randn(8)
    return norm


def group_norms_found(model):
    FusionGroupNorm(wrapped := OnnxModel(onnx.load_from_string(model.SerializeToString()))).apply()
    return sum(node.op_type == "GroupNorm" for node in wrapped.nodes())


def test_a_group_norm_is_centred_outside_its_pattern():
    # Each group has its own mean, 100 deviations from zero, whose rounding the result shows 100 times over.
    x = randn(2, 8, 6, 6) + torch.tensor([100.0] * 4 + [-100.0] * 4).view(8, 1, 1)
    case = accurate("", None, group_norm(), x, tol=200 * U[torch.float32], dynamic=({0: ANY},))
    check(case)
    assert group_norms_found(exported(case)) == 1
    check_default_on_webgpu(case)


def test_a_group_norm_of_any_size_is_fused_for_cuda():
    model = export(group_norm().half(), (randn(2, 8, 6, 6).half(),), ({0: ANY, 2: ANY, 3: ANY},), target="cuda")
    assert group_norms_found(model) == 1


def test_a_test_for_nan_is_left_out_where_there_can_be_none():
    def scaled_bytes(image):
        return (image.float() / 255 - 0.5).clamp(-0.25, 0.25).amax(-1), F.max_pool2d(image.float(), 2)

    model = export(scaled_bytes, (torch.zeros(2, 3, 64, 64, dtype=torch.uint8),), ({0: ANY},))
    assert op_types(model) - {"Constant"} == {"Cast", "Div", "Sub", "Clip", "ReduceMax", "MaxPool"}
