"""What `faithful-ops lift` prints. test_parity.py builds a graph with each lifted kernel."""

import ast
import inspect
import shutil
import subprocess
import sys
import textwrap

import pytest
import torch
from torch.utils._pytree import tree_map_only

import faithful_ops
from faithful_ops.cli.lift import fault_script, lifted_module
from faithful_ops.cli.lifting import torchlib
from faithful_ops.cli.lifting.patching import TEST_TABLE
from faithful_ops.cli.main import main
from faithful_ops.diagnose.runtime import Runner
from faithful_ops.ops.reference_forms import REFERENCE_FORMS
from tests.cases.embedding_bag import RAGGED, bags
from tests.cli.lifted import graph_of, lifted_source, loaded, spec_of
from tests.harness import assert_matches

HEADLINES = {"add": 80, "sub": 80, "_fft_r2c": 150, "_fft_c2r": 150, "_fft_c2c": 150, "stft": 150, "embedding_bag": 300}
BASICS = {"__future__", "collections", "math", "typing"}


def packages_of(source):
    statements = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    return {(getattr(x, "module", None) or alias.name).partition(".")[0] for x in statements for alias in x.names}


def run_lifted(op, *args, results, target=None):
    """The lifted module's results, as torchlib would get them."""
    (function,) = loaded(lifted_module(op, target))[1][op].overloads
    model = graph_of(function, tree_map_only(torch.Tensor, spec_of, args), {}, results)
    return Runner(model)([x for x in args if isinstance(x, torch.Tensor)]), model


@pytest.mark.parametrize("op", HEADLINES)
def test_a_headline_kernel_lifts_as_its_short_reference_form(op):
    source = lifted_module(op)
    assert len(source.splitlines()) <= HEADLINES[op]
    assert packages_of(source) <= {"onnxscript", *BASICS}
    form = next(form for form in REFERENCE_FORMS if form.function.__name__ == f"aten_{op}")
    assert inspect.getsource(form.function).partition("\ndef ")[2] in source
    assert source == lifted_module(op, "webgpu")


def test_every_kernel_lifts_with_all_that_it_names_and_nothing_of_ours(tmp_path):
    for name, entry in {k.function.__name__: k for k in faithful_ops.kernels() if not k.on_tensors}.items():
        source = lifted_source(entry)[1]
        assert packages_of(source) <= {"onnxscript", "onnx_ir", "numpy", *sys.stdlib_module_names} - {"contextvars"}
        assert "class Fault" not in source and "class Target" not in source, name
        (tmp_path / f"{name}.py").write_text(source, encoding="utf-8")
    ruff = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F821,F811,E9", tmp_path]
    result = subprocess.run(ruff, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("op", ["embedding_bag", "embedding_bag.padding_idx", "_embedding_bag"])
@pytest.mark.parametrize(("mode", "last"), [(0, False), (0, True), (1, True), (2, False)])
def test_a_lifted_bag_has_eagers_four_results(op, mode, last):
    name, _, overload = op.partition(".")
    args = *bags(RAGGED, last=last), False, mode, False, None, last, *[2] * (op != "embedding_bag")
    want = getattr(getattr(torch.ops.aten, name), overload or "default")(*args)
    got, _ = run_lifted(f"aten::{op}", *args, results=[spec_of(x) for x in want])
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in want]
    # In sum mode, eager leaves the last three unfilled.
    assert_matches(got[: 4 if mode else 1], want[: 4 if mode else 1], 1e-6)


def test_a_kernel_is_specialised_to_its_target():
    x, ops = torch.randn(99_999), {}
    for target in ("cpu", "cuda"):
        (got,), model = run_lifted("aten::softplus", x, results=[spec_of(x)], target=target)
        ops[target] = {node.op_type for node in model.graph.node}
        assert_matches([got], torch.nn.functional.softplus(x), 1e-6)
    assert "Exp" in ops["cpu"] - ops["cuda"]  # Only the CPU provider is slow at Softplus.


def test_the_row_names_the_ops_samples():
    assert 'TorchLibOpInfo("ops.aten.embedding_bag", aten_embedding_bag)' in lifted_module("embedding_bag")
    assert 'TorchLibOpInfo("ops.aten._fft_c2r", aten__fft_c2r, complex=True)' in lifted_module("aten._fft_c2r.default")


TABLE = """
def _unchanged(args, kwargs):
    return args, kwargs


TESTED_TORCHLIB_OPS: tuple = (
    TorchLibOpInfo("ops.aten._fft_c2r", fft_ops.aten__fft_c2r, complex=True).xfail(reason="é"),
    TorchLibOpInfo("ops.aten.stft", core_ops.aten_stft).xfail(reason="eager lacks it"),
    TorchLibOpInfo("sum", core_ops.aten_sum),
)
"""
# A small work tree, in torchlib's layout.
FFT = """from __future__ import annotations

import math

from onnxscript.function_libs.torch_lib.registration import torch_op
from onnxscript.onnx_opset import opset18 as op


def _only_for_c2r(x):
    return op.Mul(x, math.pi)


@torch_op("aten::_fft_c2r", trace_only=True, complex=True)
def aten__fft_c2r(self, dim, normalization, last_dim_size):
    return _only_for_c2r(self)


@torch_op("aten::_fft_r2c", trace_only=True)
def aten__fft_r2c(self, dim, normalization, onesided):
    return op.Neg(self)
"""
CORE = """from onnxscript.function_libs.torch_lib.registration import torch_op
from onnxscript.onnx_opset import opset18 as op


@torch_op("aten::erf", trace_only=True)
def aten_erf(self):
    return op.Erf(self)


@torch_op("aten::nonzero", trace_only=True)
def aten_nonzero(self):
    return op.NonZero(self)


@torch_op("aten::stft", trace_only=True)
def aten_stft(self):
    return op.Neg(self)
"""


@pytest.fixture(params=["\n", "\r\n"], ids=["lf", "crlf"])
def checkout(tmp_path, request):
    files = {torchlib.OPS_FOLDER / "fft.py": FFT, torchlib.OPS_FOLDER / "core.py": CORE, TEST_TABLE: TABLE}
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(text.replace("\n", request.param).encode())
    return tmp_path


@pytest.mark.skipif(not shutil.which("git"), reason="it needs git")
def test_patches_apply_one_after_another(checkout, capsysbinary):
    texts = {}
    for op in ("_fft_c2r", "_fft_r2c", "stft", "nonzero", "erf"):
        assert main(["lift", op, "--patch", str(checkout)]) == 0
        texts[op] = capsysbinary.readouterr().out
        subprocess.run(["git", "apply"], input=texts[op], cwd=checkout, check=True, capture_output=True)
    assert 'It ends the xfail of ops.aten._fft_c2r ("é").'.encode() in texts["_fft_c2r"]
    assert b'It leaves the xfail of ops.aten.stft ("eager lacks it").' in texts["stft"]
    assert textwrap.indent(fault_script("stft"), "    ").encode() in texts["stft"]

    fft, core = ((checkout / torchlib.OPS_FOLDER / name).read_text("utf-8") for name in ("fft.py", "core.py"))
    assert fft.count("def _dft(") == 1 and "_only_for_c2r" not in fft and "import math" not in fft
    assert "op.Neg(self)" not in fft + core
    assert len(loaded(fft)[1]["aten::_fft_c2r"].complex) == 1
    # The old function stays for the calls that ours is not for.
    (erf,) = loaded(core)[1]["aten::erf"].overloads
    single = spec_of(torch.ones(2))
    assert [node.op_type for node in graph_of(erf, (single,), {}, [single]).graph.node] == ["Erf", "Identity"]

    table = (checkout / TEST_TABLE).read_text("utf-8")
    assert "aten__fft_c2r, complex=True),\n" in table and "eager lacks it" in table
    assert 'TorchLibOpInfo("ops.aten._fft_r2c", fft_ops.aten__fft_r2c),' in table
    assert main(["lift", "_fft_c2r", "--patch", str(checkout)]) == 2
    assert b"has this patch already" in capsysbinary.readouterr().err


def test_the_script_shows_the_stock_fault(capsys):
    assert main(["lift", "sub", "--fault"]) == 0
    with pytest.raises(SystemExit) as end:
        exec(capsys.readouterr().out, {})
    assert end.value.code == 1 and "The relative error against float64 is 1.3e-01" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("nope", "No kernel is called 'nope'"),
        ("cumsum", "is a decomposition"),
        ("add --patch nowhere", "nowhere is not a work tree of onnxscript"),
        ("add --patch broken", "is not valid Python"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, capsys, line, message):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "broken" / torchlib.OPS_FOLDER).mkdir(parents=True)
    (folder / "core.py").write_text("def (")
    assert main(["lift", *line.split()]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and printed.err.count("\n") == 1 and not printed.out
