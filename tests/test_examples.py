"""The examples, and the code in the README."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import faithful_ops
from examples import audio, compare, recommender, streaming
from tests.harness import U

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("name", "bound"),
    [
        ("DLRM", 1e-6),
        ("long convolution", 1e-6),
        ("float16 residual", U[torch.float16] / 8),
        ("image classifier", 1e-6),
    ],
)
def test_compare(name, bound):
    error, _ = compare.error_and_latency(*compare.models()[name], faithful=True)
    assert error <= bound


@pytest.mark.parametrize("model", [audio.LogMel, audio.Denoiser])
def test_audio(model, tmp_path):
    """Outputs are of order 1. The logarithm magnifies the error of a weak band up to a hundred times."""
    assert audio.export_and_try(model(), tmp_path / "model.onnx") <= 1e-4


def test_streaming(tmp_path):
    """The scores are between 0 and 1."""
    assert streaming.export_and_try(streaming.Detector(), path := tmp_path / "model.onnx") <= 1e-6
    assert list(faithful_ops.initial_state(path)) == ["overlap", "hidden"]


@pytest.mark.filterwarnings("ignore")  # torch.ao is deprecated.
def test_recommender(tmp_path):
    model = recommender.with_four_bit_tables(recommender.DLRM(rows=200, tables=3))
    assert recommender.export_and_try(model, tmp_path / "model.onnx") <= 1e-6


def test_readme_code_runs(tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    Path("readme.py").write_text("\n".join(blocks), encoding="utf-8")
    runpy.run_path("readme.py")
    assert Path("model.onnx").exists()
