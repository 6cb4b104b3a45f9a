import onnx_ir as ir
import pytest
import torch

from faithful_ops.diagnose.runtime import Runner
from faithful_ops.onnx.context import Context, using
from faithful_ops.onnx.control_flow import subgraph
from faithful_ops.onnx.graph import FLOAT
from faithful_ops.onnx.products import product
from faithful_ops.targets import TARGETS
from tests.harness import relative_error
from tests.targets.cuda_model import cuda_model


def product_for(target):
    with using(Context(target=TARGETS[target])):
        graph = subgraph("product", lambda a, b: [product(a, b, FLOAT)], ir.val("a", FLOAT), ir.val("b", FLOAT))
    graph.opset_imports[""] = 18
    return ir.to_proto(ir.Model(graph, ir_version=9))


@pytest.mark.parametrize("scale", [1e-30, 1, 1e36])
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_our_product_keeps_float32s_accuracy_in_a_model_of_tf32(scale, target):
    a, b = torch.randn(30, 50) * scale, torch.randn(50, 20)
    plain, ours = (
        relative_error(cuda_model(product_for(t))([a, b])[0], a.double() @ b.double()) for t in ("webgpu", target)
    )
    assert ours < 2**-21 and plain > 2**-13


def test_a_split_product_keeps_infinities_and_nan():
    x = torch.tensor([torch.inf, -torch.inf, torch.nan, 0, 1, -12345.678, 3.4e38, 1e-3])
    (got,) = cuda_model(product_for("cuda"))([x[:, None], x[None]])
    torch.testing.assert_close(got, x[:, None] * x, rtol=2**-21, atol=0, equal_nan=True)


def test_the_cpu_takes_the_plain_product():
    a, b = torch.randn(30, 500), torch.randn(500, 20)
    plain, ours = (Runner(product_for(target))([a, b])[0] for target in ("webgpu", "cpu"))
    assert torch.equal(ours, plain) and not torch.equal(ours, (a.double() @ b.double()).float())
