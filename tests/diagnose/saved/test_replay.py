"""A saved folder, and the script in it."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import faithful_ops
from faithful_ops.cli.main import main
from faithful_ops.diagnose import eager
from faithful_ops.diagnose.files import BadFileError
from faithful_ops.diagnose.saved import replay
from faithful_ops.diagnose.verify.oracle import Oracle
from tests.cases import CASES
from tests.commands.save_table import save_table
from tests.diagnose import models
from tests.harness import ANY, Call
from tests.targets.table import need

WITHOUT_TORCH = (
    "import runpy, sys; sys.modules.update(dict.fromkeys(sys.argv.pop().split())); "
    "runpy.run_path(sys.argv.pop(), run_name='__main__')"
)


def text_model(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model with state and a dynamic axis."""
    folder, (model, args) = tmp_path_factory.mktemp("saved"), models.echo()
    report = faithful_ops.verify(model, args, dynamic_shapes=({0: ANY},), save=folder)
    assert report.ok
    return folder, report


@pytest.fixture
def folder(saved, tmp_path):
    return Path(shutil.copytree(saved[0], tmp_path / "copy"))


def replayed(folder, capsys, *flags):
    capsys.readouterr()
    return replay.main([str(folder), *flags]), *capsys.readouterr()


def test_the_folder_has_onnxs_test_layout_with_every_run(saved):
    folder, report = saved
    labels = list(dict.fromkeys(run.input for run in report.runs))
    assert labels[:3] == ["example", "example, step 2", "example, step 3"] and len(labels) > 4
    assert [run["label"] for run in json.loads((folder / "replay.json").read_text())["runs"]] == labels
    evaluator = onnx.reference.ReferenceEvaluator(str(folder / "model.onnx"))
    for number in range(len(labels)):
        data = folder / f"test_data_set_{number}"
        inputs, outputs = (sorted(data.glob(f"{kind}_*.pb")) for kind in ("input", "output"))
        feeds = {x.name: onnx.numpy_helper.to_array(x) for x in map(onnx.load_tensor, inputs)}
        for got, path in zip(evaluator.run(None, feeds), outputs, strict=True):
            np.testing.assert_allclose(got, replay.read_tensor(path), atol=1e-5)


def test_the_script_needs_no_torch_and_says_what_it_does_need(folder):
    def run(blocked):
        command = [sys.executable, "-c", WITHOUT_TORCH, folder / "replay.py", blocked]
        return subprocess.run(command, capture_output=True, text=True)

    result = run("torch faithful_ops onnxscript onnx_ir")
    assert result.returncode == 0, result.stderr
    assert "example, step 3: state['level'] holds: largest error" in result.stdout
    result = run("numpy")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)


def test_another_model_is_judged_and_carries_its_own_state(folder, capsys):
    model = onnx.load(folder / "model.onnx")
    (weight,) = (x for x in model.graph.initializer if list(x.dims) == [4, 4])
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * np.float32(1.01), weight.name))
    onnx.save(model, folder / "model.onnx")
    code, out, _ = replayed(folder, capsys)
    # The first state is zeros, so the weight shows only in the second step.
    assert code == 1 and "example: state['level'] holds" in out and "step 2: state['level'] fails" in out


@pytest.mark.parametrize("name", ["model.onnx", "replay.json", "test_data_set_1/input_0.pb"])
@pytest.mark.parametrize("harm", ["missing", "empty", "cut"])
def test_a_damaged_or_missing_file_gets_one_line(folder, capsys, name, harm):
    data = (path := folder / name).read_bytes()
    path.unlink() if harm == "missing" else path.write_bytes(data[: len(data) // 2 * (harm == "cut")])
    code, out, error = replayed(folder, capsys)
    assert (code, out, error.count("\n")) == (2, "", 1)
    assert f"{path} is {'missing' if harm == 'missing' else 'damaged'}" in error


def test_a_missing_provider_gets_one_line(folder, capsys):
    code, _, error = replayed(folder, capsys, "--provider", "NoSuchExecutionProvider")
    assert (code, error.count("\n")) == (2, 1) and "NoSuchExecutionProvider cannot be used" in error


@pytest.mark.parametrize("provider", ["webgpu", "openvino"])
def test_other_providers(tmp_path, provider):
    """In a process of its own, since WebGPU's plug-in can be registered only once."""
    need(provider)
    file = text_model("g (float[3] x) => (float[3] y) { w = Cast<to=11>(x) [wide] n = Neg(w) y = Cast<to=1>(n) }")
    assert faithful_ops.verify(Call(torch.neg), (torch.randn(3),), program=file, save=tmp_path).ok
    result = subprocess.run([sys.executable, tmp_path / "replay.py", "--provider", provider], capture_output=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert (b"Neg wide" in result.stdout.rpartition(b"fell back to the CPU:")[2]) == (provider == "webgpu")


def scaled(factor, kind="float"):
    return text_model(f"g ({kind}[300] x) => ({kind}[300] y) <{kind} k = {{{factor}}}> {{ y = Mul(x, k) }}")


def thrice(x):
    return x * 3


SINE = "g (float[300] x) => (float[300] y) <float a = {1e4}, float b = {1e8}> { p = Mul(x, %s) y = Sin(%s) }"
VERDICTS = {
    "right": (thrice, scaled(3), {}, "holds"),
    "a-few-roundings-off": (thrice, scaled(3.0000003), {}, "holds"),
    "just-too-far": (thrice, scaled(3.00005), {}, "fails"),
    "within-rtol": (thrice, scaled(3.01), {"rtol": 0.004}, "holds"),
    "past-rtol": (thrice, scaled(3.01), {"rtol": 0.003}, "fails"),
    "nan": (thrice, text_model("g (float[300] x) => (float[300] y) { y = Sqrt(x) }"), {"atol": 99}, "fails"),
    "type": (thrice, text_model("g (float[300] x) => (double[300] y) { y = Cast<to=11>(x) }"), {}, "fails"),
    "float64": (thrice, scaled(3.000000000000001, "double"), {}, "holds"),
    "float64-off": (thrice, scaled(3.000000000001, "double"), {}, "fails"),
    "index": (torch.argmax, text_model("g (float[300] x) => (int64 y) { y = ArgMin<keepdims=0>(x) }"), {}, "fails"),
    "noisy": (lambda x: (x * 1e4 * 1e4).sin(), text_model(SINE % ("b", "p")), {}, "cannot tell"),
    "one-more-input": (
        thrice,
        text_model("g (float[300] x, float z) => (float[300] y) { y = Mul(x, z) }"),
        {},
        "fails",
    ),
}


@pytest.mark.parametrize("name", VERDICTS)
def test_it_reaches_the_verdict_of_verify(tmp_path, capsys, name):
    function, file, options, verdict = VERDICTS[name]
    x = torch.randn(300, dtype=torch.float64 if "float64" in name else torch.float32)
    report = faithful_ops.verify(Call(function), (x,), program=file, save=tmp_path, **options)
    code, out, _ = replayed(tmp_path, capsys)
    assert (report.verdict, out.splitlines()[-1], code) == (verdict, f"Verdict: {verdict}", verdict != "holds")


def test_bfloat16_complex_and_numbers(tmp_path, capsys):
    model = Call(lambda x, z: (x * 0.1, z * z, x.argmax().item()))
    args = torch.randn(9).bfloat16(), torch.randn(3, dtype=torch.complex64)
    assert faithful_ops.verify(model, args, save=tmp_path).ok
    assert replayed(tmp_path, capsys)[0] == 0


def test_weights_in_a_file_of_their_own_come_along(tmp_path, capsys):
    layer, x = torch.nn.Linear(40, 40).eval(), torch.randn(2, 40)
    faithful_ops.export(layer, (x,), path := tmp_path / "net.onnx", external_data=True, verbose=False)
    folder = tmp_path / "proof"
    assert faithful_ops.verify(layer, (x,), program=path, save=folder).ok
    for source in tmp_path.glob("net.*"):
        source.unlink()
    assert replayed(folder, capsys)[0] == 0
    os.truncate(folder / "model.onnx.data", 99)
    assert "model.onnx.data is cut short" in replayed(folder, capsys)[2]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", ["notes", "notes-in-a-run", "other-model", "the-input", "a-file"])
def test_saving_overwrites_nothing_else(folder, kind):
    target, program = folder / "replay.py" if kind == "a-file" else folder, scaled(3)
    if kind == "the-input":
        program = folder / "model.onnx"
    elif kind == "other-model":
        onnx.save(program, folder / "model.onnx")
    elif kind != "a-file":
        (folder / ("notes.txt" if kind == "notes" else "test_data_set_0/notes.txt")).write_text("mine")
    before = contents(folder)
    with pytest.raises(BadFileError, match="Cannot save in"):
        faithful_ops.verify(Call(thrice), (torch.randn(300),), program=program, save=target)
    assert contents(folder) == before


def test_the_command_replaces_an_earlier_save_whole(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder.parent)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("net.py").write_text("import torch\nbuild = lambda: (torch.nn.Tanh(), (torch.ones(2),))")
    assert main(["verify", "net.py:build", "--save", "copy", "--json", "copy/report.json"]) == 2
    assert main(["verify", "net.py:build", "--save", "."]) == 2
    assert main(["verify", "net.py:build", "--save", "copy"]) == 0
    assert {path.name for path in folder.iterdir()} == {"model.onnx", "replay.json", "replay.py", "test_data_set_0"}
    assert replayed(folder, capsys)[0] == 0


def test_the_table_of_cases(tmp_path, capsys):
    save_table(tmp_path, [case for case in CASES if case.name in ("opmath/sub-torch.bfloat16", "fft/length-37")])
    code, out, _ = replayed(tmp_path, capsys)
    assert code == 0 and "2 of 2 models hold." in out
    onnx.save(scaled(3), next(tmp_path.glob("*fft*/model.onnx")))
    code, out, _ = replayed(tmp_path, capsys)
    assert code == 1 and "1 of 2 models hold." in out


@pytest.mark.parametrize(
    ("size", "errors", "verdict"),
    [(1, [1, 1.5], "holds"), (1, [1] * 15 + [3], "holds"), (1, [1] * 16 + [3], "fails"), (8, [1, 1.5], "fails")],
    ids=["a-little-more", "late", "too-late", "enough-values"],
)
def test_the_noise_in_a_few_values_may_be_small_by_luck(tmp_path, capsys, monkeypatch, size, errors, verdict):
    """The file is 12 last places off. Each sample of the noise is given, so that no order of summation decides."""

    def run_in_float64(module, call, convert=None, mode=None):
        return torch.ones(size, dtype=torch.float64) - 2.0**-23 * errors[min(next(samples), len(errors) - 1)]

    def oracle(self, *args):
        nonlocal samples
        samples = itertools.count()
        start(self, *args)

    samples, start = None, Oracle.__init__
    monkeypatch.setattr(eager, "run_in_float64", run_in_float64)
    monkeypatch.setattr(Oracle, "__init__", oracle)
    file = text_model(f"g (float[{size}] x) => (float[{size}] y) <float k = {{{12 * 2.0**-23}}}> {{ y = Add(x, k) }}")
    report = faithful_ops.verify(Call(torch.abs), (torch.ones(size),), program=file, save=tmp_path)
    assert report.verdict == verdict
    assert replayed(tmp_path, capsys)[0] == (verdict == "fails")
