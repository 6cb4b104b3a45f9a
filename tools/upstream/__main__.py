"""Apply `lift --patch` to a copy of a work tree of onnxscript, and run its op tests and its linter there.

The work tree itself is only read. Exits with 0 if all holds, 1 if something fails, and 2 if it could not run.
"""

import argparse
import collections
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from faithful_ops.cli import lift
from faithful_ops.cli.lifting import adapting, evidence, patching, torchlib
from tools.upstream.sample_counts import COUNTS_FILE

HEADLINES = ("embedding_bag", "_fft_r2c", "_fft_c2r", "_fft_c2c", "stft", "add", "sub")
_OP_TESTS = "tests/function_libs/torch_lib/ops_test.py"
_NEEDED = "torch, torchvision, onnx, onnx_ir, onnxruntime, pytest, parameterized, expecttest, lintrunner_adapters"


class Copy:
    """A copy of the work tree, and the interpreter that has what its tests need."""

    def __init__(self, checkout: Path, scratch: Path, python: Path) -> None:
        self.root, self._scratch, self._python = scratch / "onnxscript", scratch, python
        shutil.copytree(
            checkout, self.root, symlinks=True, ignore=shutil.ignore_patterns(".git", "*venv", "__pycache__")
        )
        self._environment = os.environ | {
            "PATH": os.pathsep.join([str(python.parent), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join([str(self.root), str(Path(__file__).parent)]),
            COUNTS_FILE: str(scratch / "counts.json"),
        }
        self.run("git", "init", "--quiet").check_returncode()

    def run(self, *command: str | Path, stdin: str | None = None) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            command, cwd=self.root, env=self._environment, input=stdin, capture_output=True, encoding="utf-8"
        )

    def require_packages(self) -> None:
        if (result := self.run(self._python, "-c", f"import {_NEEDED}")).returncode:
            raise OSError(f"{self._python} needs {_NEEDED}: {result.stderr.splitlines()[-1]}")

    def apply(self, diff: str) -> None:
        if (result := self.run("git", "apply", "-", stdin=diff)).returncode:
            raise OSError(f"The patch does not apply: {result.stderr}")

    def outcomes(self, scripts: Iterable[str]) -> list[tuple[bool, str]]:
        """Whether each shows its fault, and what it says."""
        result = self.run(self._python, Path(__file__).with_name("scripts.py"), stdin=json.dumps(list(scripts)))
        if result.returncode:
            raise OSError(f"The scripts could not run:\n{result.stderr[-2000:]}")
        return json.loads(result.stdout.splitlines()[-1])

    def op_tests(self, op_infos: Iterable[str]) -> dict[str, dict]:
        chosen = " or ".join(f"opinfo__{name.replace('.', '_')}_cpu_" for name in op_infos)
        result = self.run(self._python, "-m", "pytest", "-p", "sample_counts", "--color=no", _OP_TESTS, "-k", chosen)
        if result.returncode not in (0, 1):
            raise OSError(f"pytest could not run:\n{result.stdout[-2000:]}{result.stderr[-2000:]}")
        return json.loads(Path(self._environment[COUNTS_FILE]).read_text(encoding="utf-8"))

    def lint(self, files: Iterable[Path], *flags: str) -> subprocess.CompletedProcess[str]:
        return self.run("lintrunner", "--data-path", self._scratch / "lint", *flags, *files)


def _report(tests: dict[str, dict]) -> bool:
    totals = collections.Counter[str]()
    for name, test in tests.items():
        totals.update(test["samples"])
        samples = ", ".join(f"{count} {outcome}" for outcome, count in test["samples"].items())
        print(f"  {name.partition('opinfo__')[2].replace('_cpu_', ' '):48}{samples or test['outcome']}")
        if test["error"]:
            print(f"    {test['error']}")
    print("Samples:", ", ".join(f"{count} {outcome}" for outcome, count in totals.items()) or "none")
    return totals["passed"] > 0 and not totals["failed"] and all(test["outcome"] != "failed" for test in tests.values())


def _patch(copy: Copy, op: str, applies: bool) -> patching.Patch:
    present = torchlib.present_functions(copy.root)
    lifted = adapting.lift(op, None, present)
    patch = patching.patch_for(lifted, copy.root, present)
    if applies:
        copy.apply(lift.lifted_patch(op, copy.root))
        if lifted.target:  # A reference form must be laid out rightly as it comes.
            copy.lint(patch.files, "--apply-patches", "--take", "RUFF,RUFF-FORMAT")
    return patch


def try_upstream(copy: Copy, ops: Sequence[str], stock: bool, skipped_linters: str | None) -> bool:
    if stock:
        return _report(copy.op_tests(name for op in ops for name in _patch(copy, op, False).op_infos))
    present = torchlib.present_functions(copy.root)
    scripts = {op: script for op in ops if (script := evidence.fault_script(adapting.lift(op, None, present)))}
    before = copy.outcomes(scripts.values())
    patches = [_patch(copy, op, True) for op in ops]
    after = copy.outcomes(scripts.values())
    for op, (_, old), (_, new) in zip(scripts, before, after, strict=True):
        print(f"{op}\n  before: {old}\n  after:  {new}", flush=True)
    op_infos = [name for patch in patches for name in patch.op_infos]
    passes = not op_infos or _report(copy.op_tests(op_infos))
    files = sorted({file for patch in patches for file in patch.files})
    linted = copy.lint(files, *(("--skip", skipped_linters) if skipped_linters else ()))
    print("Linter:", (linted.stdout + linted.stderr).strip())
    return passes and not linted.returncode and not any(fails for fails, _ in after)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.upstream", description=__doc__)
    parser.add_argument("checkout", type=Path, help="a work tree of onnxscript")
    parser.add_argument("ops", nargs="*", default=HEADLINES, help="the default is those that have a reference form")
    parser.add_argument("--python", type=Path, default=Path(sys.executable), help="one with onnxscript's dev packages")
    parser.add_argument("--stock", action="store_true", help="run the same op tests without the patches")
    parser.add_argument("--skip-linters", metavar="CODES", help="as lintrunner's --skip, for one that is not installed")
    given = parser.parse_args()
    try:
        torchlib.present_functions(given.checkout)
        with tempfile.TemporaryDirectory() as scratch:
            copy = Copy(given.checkout, Path(scratch), given.python.absolute())
            copy.require_packages()
            return int(not try_upstream(copy, given.ops, given.stock, given.skip_linters))
    except (OSError, LookupError, ValueError) as error:
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
