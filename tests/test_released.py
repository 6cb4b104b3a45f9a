"""What version 0.1.0 released keeps working: its names, arguments, flags, exit codes and stored formats."""

import dataclasses
import inspect
import json

import onnx
import pytest
import torch

import faithful_ops
from faithful_ops import diagnose
from faithful_ops.cli.main import main
from tests.harness import Call

OPTIONS = "only=None, skip=None, reference='opmath'"
SIGNATURES = {
    "register": f"*, {OPTIONS}",
    "unregister": "",
    "kernels": "",
    "export": f"model, args=(), f=None, *, {OPTIONS}, **kwargs",
    "dynamo_export": "model, /, *args, export_options=None, **kwargs",
    "translation_table": f"*, {OPTIONS}",
    "check": f"model, args=(), kwargs=None, *, dynamic_shapes=None, provider='cpu', {OPTIONS}, **export_options",
    "verify": (
        "model, args=(), kwargs=None, *, program=None, dynamic_shapes=None, more_inputs=(), providers=None, rtol=None, "
        f"atol=None, compare_stock=False, timing=False, every_op=False, {OPTIONS}, **export_options"
    ),
}
FIELDS = {
    "CheckReport": "model ok notes provider problems replacements",
    "VerifyReport": "model ok notes runs error fault steps stock timings",
    "Errors": "max_abs max_rel max_ulp differing nan_mismatches inf_mismatches",
    "Finding": "kind op message advice count places",
    "Output": "name shape dtype errors noise excess problem ok",
    "Place": "module source",
    "Run": "input provider optimized outputs error ok",
    "Step": "op place error noise problem",
    "Timing": "name milliseconds",
}
FAMILIES = ["embedding_bag", "fft", "complex", "arithmetic", "rounding", "optimizer", "math", "arguments"]
# What 0.1.0 wrote for `x + 0.1` with reference="cpu", which rounds the scalar to float16 first.
STORED = """
<ir_version: 10, opset_import: ["" : 20], producer_name: "pytorch", metadata_props: [
    "faithful_ops.families": "embedding_bag,fft,complex,arithmetic,rounding,optimizer,math,arguments",
    "faithful_ops.overridden": "aten::add.Tensor", "faithful_ops.reference": "cpu", "faithful_ops.version": "0.1.0"]>
main_graph (float16[999] args_0) => (float16[999] add) <float val_1 = {0.0999755859375}> {
    val_0 = Cast <to: int = 1> (args_0)
    val_2 = Add (val_0, val_1)
    add = Cast <to: int = 10> (val_2)
}
"""
NET = """
import torch

def build():
    return torch.nn.Linear(2, 2).eval(), (torch.ones(1, 2),)
"""


@pytest.mark.parametrize("name", SIGNATURES)
def test_each_function_takes_the_arguments_that_it_took(name):
    released = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters
    now = inspect.signature(getattr(faithful_ops, name)).parameters
    assert [(p.name, p.kind, p.default) for p in now.values() if p.name in released] == [
        (p.name, p.kind, p.default) for p in released.values()
    ]
    added = [p for p in now.values() if p.name not in released]
    assert all(p.kind is p.KEYWORD_ONLY and p.default is not p.empty for p in added)


@pytest.mark.parametrize("name", FIELDS)
def test_each_report_type_has_its_fields_in_their_order(name):
    released, fields = FIELDS[name].split(), dataclasses.fields(getattr(diagnose, name))
    assert [field.name for field in fields[: len(released)]] == released
    assert all(not field.init or field.default is not dataclasses.MISSING for field in fields[len(released) :])


def test_the_families_and_the_catalogue():
    faithful_ops.register(only=FAMILIES, skip=FAMILIES[:1])
    assert inspect.isfunction(faithful_ops.kernels)
    entry = next(entry for entry in faithful_ops.kernels() if entry.op == "aten::add.Tensor" and not entry.on_tensors)
    assert (entry.family, entry.function.__name__) == ("arithmetic", "aten_add")
    assert entry.fixes and entry.bound


def test_verify_reads_back_the_metadata_of_a_stored_file(tmp_path):
    onnx.save(onnx.parser.parse_model(STORED), path := tmp_path / "stored.onnx")
    model, args = Call(lambda x: x + 0.1), (torch.linspace(-1, 1, 999).half(),)
    report = faithful_ops.verify(model, args, program=path)
    assert report.ok
    assert all(run.outputs[0].errors.differing == 0 for run in report.runs)
    stored = json.loads(report.to_json())
    run = stored["runs"][0]
    for name, record in {"VerifyReport": stored, "Run": run, "Output": run["outputs"][0]}.items():
        assert set(FIELDS[name].split()) <= set(record)


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("export net.py:build -o out.onnx --only fft,math --skip math --reference cpu --opset 18", 0),
        ("check net.py:build --provider cuda --json check.json --html check.html", 0),
        ("verify net.py:build --provider cpu --rtol 1e-3 --atol 1e-3 --compare-stock --json -", 0),
        ("verify net.py:build --onnx other.onnx", 1),
        ("verify missing.pt2", 2),
        ("kernels --json --only none", 0),
        ("lift aten::add.Tensor", 0),
    ],
)
def test_the_command_line(tmp_path, monkeypatch, line, code):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(NET, encoding="utf-8")
    other = '<ir_version: 9, opset_import: ["": 18]> g (float[1, 2] x) => (float[1, 2] y) { y = Exp(x) }'
    onnx.save(onnx.parser.parse_model(other), "other.onnx")
    assert main(line.split()) == code
