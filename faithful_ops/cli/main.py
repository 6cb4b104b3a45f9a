"""The `faithful-ops` command."""

import argparse
import contextlib
import io
import json
import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from rich.console import Console

import faithful_ops
from faithful_ops.cli import writing
from faithful_ops.diagnose import calls, files, places
from faithful_ops.diagnose.observing import observe
from faithful_ops.diagnose.progress import progress, quietly
from faithful_ops.diagnose.report import outline, terminal
from faithful_ops.diagnose.saved.folder import require_free
from faithful_ops.diagnose.sensitive import sensitive_nodes
from faithful_ops.frontend.options import REFERENCES, Options
from faithful_ops.registry import FAMILIES
from faithful_ops.targets import DEFAULT, TARGETS

HOLDS, PROBLEMS, COULD_NOT_RUN = 0, 1, 2

_EXIT_CODES = "Exit codes: 0 it holds, 1 problems were found, 2 it could not run."
_RUNS_CODE = "Loading a model runs its code, from a .pt2 file too: use only files that you trust."


def _families(text: str) -> list[str]:
    return [] if text == "none" else text.replace(",", " ").split()


def _options(given: argparse.Namespace) -> dict[str, Any]:
    options = {"only": given.only, "skip": given.skip, "reference": given.reference, "target": given.target}
    Options.parse(**options)
    return options


def _show(renderable: Any) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a module's name may be outside the locale's encoding
    Console(width=None if sys.stdout.isatty() else terminal.WIDTH).print(renderable)


def _complain(message: str) -> None:
    print(terminal.plain(f"faithful-ops: {message}").plain, file=sys.stderr)


def _export(given: argparse.Namespace) -> int:
    options = Options.parse(**_options(given))
    source = files.model_file(given.model)
    name = f"{source.stem}.onnx"
    path = writing.destination(name if given.output is None else given.output, [(source, "the model itself")], name)
    # The file may be standard output, so nothing else goes there.
    with contextlib.redirect_stdout(sys.stderr):
        loaded = files.read_model(given.model)
        call = calls.example_call(loaded["model"], loaded.get("args", ()), loaded.get("kwargs"))
        settings = {"dynamic_shapes": loaded.get("dynamic_shapes"), "opset_version": given.opset}
        with progress() as show, quietly():
            show("Exporting")
            seen = observe(loaded["model"], call.args, call.kwargs, options, **settings)
    if seen.program is None:
        cause = places.root_cause(seen.error or Exception())
        _complain(f"the export fails ({places.summary(cause)}). `faithful-ops check` lists every blocker.")
        return PROBLEMS
    writing.save_whole(seen.program, path)
    print(f"Wrote {path}", file=sys.stdout if path.is_file() else sys.stderr)
    return HOLDS


def _check_files(given: argparse.Namespace) -> None:
    taken = [(files.model_file(given.model), "the model itself")]
    if judged := getattr(given, "onnx", None):
        taken.append((judged, "the file to judge"))
        model = files.read_onnx(judged)
        taken += [(data, "where the file to judge keeps its weights") for data in files.weight_files(model, judged)]
        if given.opset not in (None, *(entry.version for entry in model.opset_import if not entry.domain)):
            raise files.BadFileError(f"{judged} does not have opset {given.opset}. Leave out --opset with --onnx.")
    if given.json == given.html == "-":
        raise files.BadFileError("--json and --html cannot both go to standard output.")
    for text in (given.json, given.html):
        if text not in (None, "-"):
            taken.append((writing.destination(text, taken), "the JSON report"))
    if (folder := getattr(given, "save", None)) is not None:
        require_free(folder, [path for path, _ in taken])


def _report(given: argparse.Namespace) -> int:
    options = {**_options(given), "opset_version": given.opset}
    _check_files(given)
    # What the model prints must not mix with the report.
    with contextlib.redirect_stdout(sys.stderr):
        if given.command == "check":
            check, loaded = faithful_ops.check, files.read_model(given.model)
            loaded.pop("more_inputs", None)
            report: Any = check(**loaded, provider=given.provider, **options)
        else:
            options |= {
                name: getattr(given, name)
                for name in ("rtol", "atol", "compare_stock", "timing", "other_sizes", "save")
            }
            verify, loaded = faithful_ops.verify, files.read_model(given.model)
            report = verify(
                **loaded, program=given.onnx, providers=given.provider, every_op=bool(given.html), **options
            )
    for path, render in ((given.json, report.to_json), (given.html, report.to_html)):
        if path == "-":
            print(render())
        elif path is not None:
            Path(path).write_text(render(), encoding="utf-8")
    if "-" not in (given.json, given.html):
        _show(report)
    return HOLDS if report.ok else PROBLEMS


def _kernels(given: argparse.Namespace) -> int:
    options, columns = Options.parse(given.only, given.skip, "opmath"), ("op", "family", "fixes", "bound")
    rows = [{name: getattr(k, name) for name in columns} for k in faithful_ops.kernels() if k.family in options]
    if given.json:
        print(json.dumps(rows, indent=2))
    else:
        _show(terminal.drawn(outline.Table("Kernels", columns, [outline.Row(list(row.values())) for row in rows])))
    return HOLDS


def _sensitive_nodes(given: argparse.Namespace) -> int:
    names = sensitive_nodes(given.file)
    for line in [json.dumps(names, indent=2)] if given.json else (terminal.plain(name).plain for name in names):
        print(line)
    return HOLDS


def _lift(given: argparse.Namespace) -> int:
    from faithful_ops.cli import lift

    if given.fault:
        text = lift.fault_script(given.op)
    elif given.patch is not None:
        text = lift.lifted_patch(given.op, given.patch, given.target)
    else:
        text = lift.lifted_module(given.op, given.target)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="")  # a diff must keep its bytes
    print(text, end="")
    return HOLDS


def _run(options: dict[str, Any], script: str, *arguments: str) -> int:
    """As `python script.py ARGS`: the script's exceptions and exit code are its own."""
    faithful_ops.register(**options)
    sys.argv, sys.path[0] = [script, *arguments], str(Path(script).resolve().parent)
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception as error:
        own = error.__traceback__
        while own is not None and own.tb_frame.f_code.co_filename != script:
            own = own.tb_next
        sys.excepthook(type(error), error.with_traceback(own), own)
        return 1
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(COULD_NOT_RUN, f"{self.prog}: {message}. See {self.prog} --help.\n")


def _parser() -> argparse.ArgumentParser:
    families = _Parser(add_help=False)
    listed: dict[str, Any] = {"type": _families, "action": "extend", "metavar": "FAMILIES"}
    families.add_argument("--only", **listed, help=f"a comma-separated list from: {', '.join(FAMILIES)}; or none")
    families.add_argument("--skip", **listed, help="families to leave to the stock exporter")
    overrides = _Parser(add_help=False, parents=[families])
    overrides.add_argument("--reference", choices=REFERENCES, default="opmath", help="whose half-precision scalars")
    overrides.add_argument("--target", choices=TARGETS, default=DEFAULT.name, help="who will run the file")
    model = _Parser(add_help=False, parents=[overrides])
    model.add_argument(
        "model", metavar="MODEL", help="a .pt2 from torch.export.save, or file.py:function, which returns (model, args)"
    )
    model.add_argument("--opset", type=int, help="the ONNX opset; one that cannot be had is refused")
    report = _Parser(add_help=False, parents=[model])
    report.add_argument("--json", metavar="FILE", help="write the report as JSON; - is standard output")
    report.add_argument("--html", metavar="FILE", help="write the report as one HTML page")

    epilog = f"{_RUNS_CODE} {_EXIT_CODES}"
    parser = _Parser(prog="faithful-ops", description=faithful_ops.__doc__, epilog=epilog)
    parser.add_argument("--version", action="version", version=f"faithful-ops {faithful_ops.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, action: Any, text: str, *parents: _Parser, epilog: str | None = None) -> Any:
        added = commands.add_parser(name, help=text, description=text, parents=parents, epilog=epilog)
        added.set_defaults(action=action)
        return added.add_argument

    add = command("export", _export, "write a faithful ONNX file", model, epilog=epilog)
    add("-o", "--output", metavar="FILE", help="a file or a folder; the default is the model's name with .onnx")
    add = command("check", _report, "list everything that would block an export", report, epilog=epilog)
    add("--provider", default="cpu", help="cpu (the default) or cuda, which needs no GPU")
    add = command("verify", _report, "compare the exported file with PyTorch", report, epilog=epilog)
    add("--onnx", type=Path, metavar="FILE", help="judge this file in place of a new export")
    add("--provider", action="append", help="cpu (the default), cuda, webgpu or openvino; may be repeated")
    add("--no-other-sizes", dest="other_sizes", action="store_false", help="run only the sizes that are given")
    add("--rtol", type=float, help="a relative tolerance in place of the default verdict")
    add("--atol", type=float, help="an absolute tolerance in place of the default verdict")
    add("--compare-stock", action="store_true", help="also judge the stock exporter's file")
    add("--timing", action="store_true", help="time eager, the stock file and this one")
    add("--save", type=Path, metavar="FOLDER", help="write the file, the runs and replay.py, for another machine")
    add = command("kernels", _kernels, "list the ops that faithful_ops replaces", families)
    add("--json", action="store_true", help="print the list as JSON")
    add = command("sensitive-nodes", _sensitive_nodes, "list the nodes to keep out of quantisation and float16")
    add("file", type=Path, metavar="FILE", help="an exported ONNX file")
    add("--json", action="store_true", help="print the names as a JSON list")
    add = command("run", None, "run a Python script with faithful_ops registered", overrides)
    add("script", nargs=argparse.PARSER, metavar="SCRIPT", help="the script, then its own arguments")
    forms = _Parser(add_help=False)
    add = forms.add_mutually_exclusive_group().add_argument
    add("--patch", type=Path, metavar="CHECKOUT", help="print a diff against this work tree of onnxscript")
    add("--fault", action="store_true", help="print only the script that shows the stock exporter's fault")
    add = command("lift", _lift, "print one kernel as a module in torchlib's form", forms)
    add("op", metavar="OP", help="an op from `faithful-ops kernels`, such as aten::add.Tensor")
    add("--target", choices=TARGETS, help="the runtime to specialise a kernel to; a reference form has none")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(argv)
    try:
        if given.command != "run":
            return int(given.action(given))
        options, script = _options(given), given.script[given.script[0] == "--" :]
        files.existing(Path(script[0]))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return COULD_NOT_RUN
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        ours = type(error) in (files.BadFileError, ValueError, LookupError, ImportError, RuntimeError)
        _complain(places.summary(error).partition(": ")[2] if ours else places.summary(error))
        return COULD_NOT_RUN
    return _run(options, *script)
