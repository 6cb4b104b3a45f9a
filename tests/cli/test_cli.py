import functools
import io
import json
import os
import re
import stat
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import onnx
import pytest
import torch

import faithful_ops
from faithful_ops.cli.main import main
from tests.diagnose import models

SOURCE = """import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x / (x * x + 1e-8)  # ε

def build():
    print("loading")
    return Model().eval(), (torch.full((3,), 1e-4),)
"""


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    Path("net.py").write_text(SOURCE, encoding="utf-8")


@functools.cache
def program_bytes():
    program = torch.export.export(*models.epsilon(), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    torch.export.save(program, buffer := io.BytesIO())
    return buffer.getvalue()


def saved(path="net.pt2"):
    Path(path).write_bytes(program_bytes())
    return path


def with_a_flipped_bit():
    """In the middle of the largest weight."""
    data, archive = bytearray(program_bytes()), zipfile.ZipFile(io.BytesIO(program_bytes()))
    weights = [m for m in archive.infolist() if re.search("weight|state_dict", m.filename) and "json" not in m.filename]
    member = max(weights, key=lambda m: m.file_size)
    data[data.index(archive.read(member)) + member.file_size // 2] ^= 1
    return data


def python(*arguments):
    root = str(Path(faithful_ops.__file__).parents[1])
    prelude = f"import runpy, sys; sys.path.insert(1, {root!r}); sys.modules['onnxruntime'] = None; "
    command = [sys.executable, "-c", prelude + "runpy.run_module('faithful_ops', run_name='__main__')", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_exit_codes_and_reports(capsys):
    assert main(["verify", "net.py:build", "--html", "page.html"]) == 0
    assert "matches PyTorch" in capsys.readouterr().out
    assert "<svg" in Path("page.html").read_text(encoding="utf-8")
    assert main(["verify", "net.py:build", "--skip", "optimizer,fft", "--json", "-"]) == 1
    assert json.loads(capsys.readouterr().out)["fault"]["place"]["source"].endswith("net.py:5")
    assert main(["check", "net.py:build", "--provider", "cuda"]) == 0
    assert main(["verify", "net.py:build", "--provider", "NoSuchExecutionProvider"]) == 2
    assert "NoSuchExecutionProvider is missing" in capsys.readouterr().err


def test_a_saved_program_is_exported_checked_and_verified(capsys):
    assert main(["export", saved(), "--only", "none", "--opset", "18"]) == 0
    assert onnx.load("net.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_param
    assert main(["check", "net.pt2"]) == 0
    assert main(["verify", "net.pt2", "--onnx", "net.onnx", "--opset", "18"]) == 1
    assert models.line_of("epsilon") in capsys.readouterr().out
    assert main(["verify", "net.pt2"]) == 0


def test_a_failed_export_leaves_the_old_file(monkeypatch, capsys):
    Path("out.onnx").write_text("old")
    Path("bad.py").write_text("from tests.diagnose.models import blocked")
    assert main(["export", "bad.py:blocked", "-o", "out.onnx"]) == 1
    assert "the export fails" in capsys.readouterr().err

    def disk_fills(self, path, **_):
        Path(path).write_text("half a fi")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch.onnx.ONNXProgram, "save", disk_fills)
    assert main(["export", "net.py:build", "-o", "out.onnx"]) == 2
    assert "No space left on device" in capsys.readouterr().err
    assert Path("out.onnx").read_text() == "old"
    assert {path.name for path in Path().iterdir()} - {"__pycache__"} == {"net.py", "bad.py", "out.onnx"}


def test_each_bad_input_gets_one_clear_line(capsys):
    Path("cut.pt2").write_bytes(Path(saved()).read_bytes()[:5000])
    Path("empty.pt2").touch()
    Path("flipped.pt2").write_bytes(with_a_flipped_bit())
    Path("link.pt2").symlink_to("net.pt2")
    os.link("net.py", "twin.py")
    Path("dangling.onnx").symlink_to("nothing.onnx")
    faithful_ops.export(*models.epsilon(), "whole.onnx", external_data=True, verbose=False)
    torch.save({"weight": torch.ones(1)}, "weights.pt")
    Path("apart.onnx").write_bytes(Path("whole.onnx").read_bytes().replace(b"whole.onnx.data", b"apart.onnx.data"))
    Path("cut.onnx").write_bytes(Path("apart.onnx").read_bytes()[:500])
    Path("broken.py").write_text("def build(:\n")
    Path("odd.py").write_text("def raises():\n    return {}['key']\ndef number():\n    return 3\n")
    Path("wide.py").write_text(SOURCE, encoding="utf-16")
    before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    for arguments, expected in [
        ("check missing.pt2", "missing.pt2: no such file"),
        ("check missing.py:build", "missing.py: no such file"),
        ("check .", "is a folder"),
        ("check cut.pt2", "cut.pt2 is cut short"),
        ("check empty.pt2", "not a saved program"),
        ("check weights.pt", "not from torch.export.save"),
        ("verify cut.onnx", "--onnx"),
        ("check net.py", "net.py:build"),
        ("check net.py:other", "no function named other"),
        ("check broken.py:build", "broken.py is not valid Python"),
        ("check wide.py:build", "wide.py is not valid Python"),
        ("check odd.py:raises", "odd.py:2 raised KeyError"),
        ("check odd.py:number", "must return (model, args)"),
        ("verify net.pt2 --onnx cut.onnx", "cut.onnx is not an ONNX file, or is cut short"),
        ("verify net.pt2 --onnx net.pt2", "net.pt2 is not an ONNX file"),
        ("verify net.pt2 --onnx apart.onnx", "apart.onnx.data, which is missing"),
        ("export net.pt2 -o net.pt2", "the model itself"),
        ("export net.pt2 -o nowhere/net.onnx", "its folder does not exist"),
        ("export net.py:build -o twin.py", "the model itself"),
        ("export net.pt2 -o newdir/", "no such folder"),
        ("export net.pt2 -o dangling.onnx", "a link to a file that does not exist"),
        ("check net.py:build --json net.py", "the model itself"),
        ("check net.pt2 --html link.pt2", "the model itself"),
        ("check net.pt2 --json newdir/", "no such folder"),
        ("check net.pt2 --json report --html ./report", "the JSON report"),
        ("check net.pt2 --json - --html -", "both go to standard output"),
        ("verify net.pt2 --onnx whole.onnx --json whole.onnx", "the file to judge"),
        ("verify net.pt2 --onnx whole.onnx --html whole.onnx.data", "keeps its weights"),
        ("verify net.pt2 --onnx whole.onnx --opset 17", "does not have opset 17"),
        ("export flipped.pt2", "does not match its checksum"),
        ("export net.pt2 --opset 0", "no opset 0"),
        ("check net.pt2 --opset 99", "no opset 99"),
        ("verify net.pt2 --opset -1", "no opset -1"),
        ("export net.pt2 --opset 17", "cannot bring this model to opset 17"),
        ("sensitive-nodes net.pt2", "net.pt2 is not an ONNX file"),
        ("kernels --only ftt", "unknown family, 'ftt'"),
        ("run missing.py", "missing.py: no such file"),
        ("lift aten::nothing", "aten::nothing"),
    ]:
        capsys.readouterr()
        assert main(arguments.split()) == 2, arguments
        out, err = capsys.readouterr()
        assert (out, err.count("\n")) == ("", 1), arguments
        assert expected in err, arguments
    assert before == {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize("opset", [17, 21])
def test_the_opset_and_the_target_are_delivered(opset):
    assert main(["export", "net.py:build", "--opset", str(opset), "--target", "cuda"]) == 0
    onnx.checker.check_model(model := onnx.load("net.onnx"), full_check=True)
    assert model.opset_import[0].version == opset
    assert {entry.key: entry.value for entry in model.metadata_props}["faithful_ops.target"] == "cuda"


def test_export_writes_as_cp_would():
    def export(name):
        assert main(["export", "net.py:build", "-o", name]) == 0

    export("model.json")
    whole = Path("model.json").read_bytes()
    assert onnx.load_from_string(whole).graph.node
    Path("private.onnx").touch(mode=0o600)
    Path("link.onnx").symlink_to("private.onnx")
    export("link.onnx")
    assert Path("link.onnx").is_symlink()
    assert (Path("private.onnx").read_bytes(), stat.S_IMODE(os.stat("private.onnx").st_mode)) == (whole, 0o600)
    Path("folder").mkdir()
    Path("other name").touch()
    os.link("other name", "folder/net.onnx")
    export("folder/")
    assert Path("other name").read_bytes() == whole
    os.mkfifo("pipe")
    read = []
    (reader := threading.Thread(target=lambda: read.append(Path("pipe").read_bytes()), daemon=True)).start()
    export("pipe")
    reader.join(10)
    assert Path("pipe").is_fifo()
    assert read == [whole]


def test_a_file_as_windows_saves_it_and_with_neighbours(capsys):
    Path("my models").mkdir()
    Path("my models/layers_of_mine.py").write_text(SOURCE, encoding="utf-8-sig", newline="\r\n")
    Path("my models/torch-model.py").write_text("from layers_of_mine import build\n")
    assert main(["verify", "my models/torch-model.py:build", "--only", "none"]) == 1
    assert "layers_of_mine.py:5" in capsys.readouterr().out


def test_a_file_inside_a_package():
    Path("speech_of_mine").mkdir()
    Path("speech_of_mine/__init__.py").touch()
    Path("speech_of_mine/layers.py").write_text(SOURCE, encoding="utf-8")
    Path("speech_of_mine/example.py").write_text("from .layers import build\n")
    assert main(["export", "speech_of_mine/example.py:build"]) == 0
    assert onnx.load("example.onnx").graph.node


def test_kernels_and_lift(capsys):
    assert main(["kernels", "--only", "fft", "--json"]) == 0
    listed = [row["op"] for row in json.loads(capsys.readouterr().out)]
    assert listed == [kernel.op for kernel in faithful_ops.kernels() if kernel.family == "fft"]
    assert main(["kernels"]) == 0
    assert "aten::stft" in capsys.readouterr().out
    assert main(["lift", "aten::add.Tensor"]) == 0
    assert "@torch_op" in capsys.readouterr().out


@pytest.mark.parametrize("command", [[], ["export"], ["check"], ["verify"]])
def test_the_help_says_that_loading_runs_code(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--help"])
    assert "Loading a model runs its code" in " ".join(capsys.readouterr().out.split())


def test_run_registers_and_gives_the_script_its_own_arguments_and_exit_code():
    """It starts an interpreter with no ONNX Runtime, so it also shows that the other commands here need none."""
    Path("tools").mkdir()
    Path("tools/neighbour.py").write_text("CODE = 7\n")
    Path("tools/script.py").write_text(
        "import sys, torch, neighbour\n"
        "from faithful_ops.cli.main import main\n"
        "program = torch.onnx.export(torch.nn.ReLU().eval(), (torch.ones(1),), dynamo=True, verbose=False)\n"
        "print(__name__, sys.argv, program.model.metadata_props['faithful_ops.families'])\n"
        "assert main(['export', 'net.py:build']) == main(['sensitive-nodes', 'net.onnx', '--json']) == 0\n"
        "sys.exit(neighbour.CODE)\n"
    )
    result = python("run", "--only", "fft", "tools/script.py", "--only", "x", "--", "-h")
    own_line = "__main__ ['tools/script.py', '--only', 'x', '--', '-h'] fft"
    assert result.stdout.splitlines() == [own_line, "Wrote net.onnx", "[]"], result.stderr
    assert result.returncode == 7
    assert "faithful_ops.version" in {entry.key for entry in onnx.load("net.onnx").metadata_props}


def test_run_shows_the_scripts_own_traceback(capsys):
    Path("script.py").write_text("1 / 0\n")
    assert main(["run", "script.py"]) == 1
    error = capsys.readouterr().err
    assert "ZeroDivisionError" in error
    assert "runpy" not in error


def test_a_model_with_state(capsys):
    # Running models.py a second time would redefine its ops for the other tests.
    Path("echo.py").write_text("from tests.diagnose.models import echo")
    echo = "echo.py:echo"
    assert main(["export", echo, "-o", "carried.onnx"]) == 0
    assert main(["verify", echo, "--skip", "state"]) == 1
    assert "The model writes tail, level" in capsys.readouterr().out
    assert main(["verify", echo, "--json", "-"]) == 0
    assert json.loads(capsys.readouterr().out)["runs"][2]["input"] == "example, step 3"
    assert list(faithful_ops.initial_state("carried.onnx")) == ["tail", "level"]
