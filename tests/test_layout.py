"""Imports point one way, and each outside dependency stays in its layer."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import faithful_ops

ROOT = Path(faithful_ops.__file__).parent
FORBIDDEN = {
    "ops": ("faithful_ops.passes", "faithful_ops.exporter", "faithful_ops.diagnose", "torch.onnx", "onnxruntime"),
    "passes": ("faithful_ops.ops", "faithful_ops.exporter", "faithful_ops.diagnose", "torch", "onnxruntime"),
    "exporter": ("faithful_ops.diagnose", "onnxruntime"),
    "diagnose": ("torch.onnx._",),
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", FORBIDDEN)
def test_imports_point_one_way(layer):
    files = list((ROOT / layer).rglob("*.py"))
    assert files
    assert not [(path.name, name) for path in files for name in imports(path) if name.startswith(FORBIDDEN[layer])]


def test_exporting_needs_no_runtime_and_importing_changes_nothing():
    script = """
import sys
sys.modules["onnxruntime"] = None
import torch, faithful_ops
model, args = torch.nn.Linear(2, 2).eval(), (torch.ones(1, 2),)
assert "faithful_ops.version" not in torch.onnx.export(model, args, dynamo=True).model.metadata_props
assert "faithful_ops.version" in faithful_ops.export(model, args).model.metadata_props
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
