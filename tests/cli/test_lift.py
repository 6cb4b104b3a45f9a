import subprocess
import sys

import pytest

import faithful_ops
from faithful_ops.cli.lift import lifted_module

# Each lifted kernel takes the place of torchlib's own, in a process where faithful_ops cannot be imported.
SCRIPT = """
import sys
sys.modules["faithful_ops"] = None
import onnxruntime, torch
from onnxscript._framework_apis.torch_2_6 import get_torchlib_ops
from onnxscript.function_libs.torch_lib.registration import default_registry
from torch.onnx._internal.exporter._torchlib import _torchlib_registry as torchs_own

get_torchlib_ops()
for name in ("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only", "add.Tensor", "add.Scalar"):
    if f"aten::{name}" in default_registry:
        default_registry[f"aten::{name}"].overloads.clear()
default_registry["aten::_fft_c2r"].complex.clear()
torchs_own.get_torchlib_ops()
torchs_own._registry[:] = [entry for entry in torchs_own._registry if entry.fx_target is not torch.ops.aten.add.Tensor]
import lifted_embedding_bag, lifted__fft_c2r, lifted_add

class Model(torch.nn.Module):
    def forward(self, w, i, o, z, a, b):
        bags = torch.ops.aten._embedding_bag(w, i, o, False, 1, False, None, False, 2)[0]
        return bags, torch.fft.irfft(torch.view_as_complex(z)), torch.add(a, b, alpha=0.3)

torch.manual_seed(0)
bags = torch.randn(5, 4), torch.randint(5, (9,)), torch.tensor([0, 4, 4])
args = *bags, torch.randn(2, 201, 2), *torch.randn(2, 999).half()
model = torch.onnx.export(Model().eval(), args, dynamo=True).model_proto
assert not {node.op_type for node in model.graph.node} & {"DFT", "SequenceEmpty"}
session = onnxruntime.InferenceSession(model.SerializeToString())
got = session.run(None, {spec.name: arg.numpy() for spec, arg in zip(session.get_inputs(), args)})
wider = {torch.float32: torch.float64, torch.float16: torch.float32}
want = Model()(*(arg.to(wider.get(arg.dtype, arg.dtype)) for arg in args))
for g, w in zip(got[:2], want):
    assert (torch.from_numpy(g) - w).norm() <= 1e-6 * w.norm()
assert torch.equal(torch.from_numpy(got[2]), want[2].half())
"""


def test_lifted_kernels_match_eager_without_faithful_ops(tmp_path):
    for op in ("embedding_bag", "_fft_c2r", "add"):
        (tmp_path / f"lifted_{op}.py").write_text(lifted_module(op), encoding="utf-8")
    result = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


def test_every_onnx_kernel_lifts_with_all_that_it_names(tmp_path):
    names = {k.function.__name__ for k in faithful_ops.kernels() if not k.on_tensors}
    for name in names:
        source = lifted_module(name)
        assert "trace_only=True" in source and "TorchLibOpInfo(" in source and "import faithful_ops" not in source
        (tmp_path / f"{name}.py").write_text(source, encoding="utf-8")
    undefined = [
        sys.executable,
        "-m",
        "ruff",
        "check",
        "--isolated",
        "--no-cache",
        "--select",
        "F821,F811,E9",
        tmp_path,
    ]
    result = subprocess.run(undefined, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_an_unknown_op_is_named():
    with pytest.raises(LookupError, match="No kernel is called 'nope'"):
        lifted_module("nope")
