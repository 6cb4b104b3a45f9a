"""Check, with no GPU, that ONNX Runtime's CUDA provider takes the data path of every kernel in every dtype.

This is a placement check: each graph is loaded, and none is run. It says nothing about values.
"""

import argparse
import fnmatch
import json
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import onnx
import torch
from torch.utils._pytree import tree_leaves

import tools
from tests.cases import CASES
from tests.harness import Case, exported, in_dtype, kernels_used
from tests.placement import behind_a_layer, misplaced
from tools.cuda_stubs import build_stubs
from tools.quick_exports import make_exports_quick

DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def _own_dtype(case: Case) -> torch.dtype | None:
    weights = case.fn.parameters() if isinstance(case.fn, torch.nn.Module) else ()
    types = (t.dtype.to_real() for t in (*tree_leaves(case.args), *weights))
    return next((dtype for dtype in types if dtype in DTYPES), None)


def _exported_in(case: Case, dtype: torch.dtype) -> onnx.ModelProto | None:
    """None if eager does not take this dtype, or the kernel refuses it or leaves it to the stock translation."""
    try:
        model = (twin := in_dtype(case, dtype)) and exported(twin)
    except torch.onnx.OnnxExporterError as error:
        if "faithful_ops cannot export" not in str(error):
            raise
        return None
    return model if model and case.kernel in kernels_used(model) else None


def graphs(cases: list[Case], every_case: bool) -> Iterator[tuple[Case, torch.dtype | None, onnx.ModelProto]]:
    """Each case as it stands. Then each kernel in the dtypes that its cases lack."""
    covered = set()
    for case in cases:
        covered.add((case.kernel, _own_dtype(case)))
        yield case, _own_dtype(case), exported(case)
    for case in (case for case in cases if case.kernel and _own_dtype(case)):
        for dtype in DTYPES:
            wanted = dtype != _own_dtype(case) if every_case else (case.kernel, dtype) not in covered
            if wanted and (model := _exported_in(case, dtype)):
                covered.add((case.kernel, dtype))
                yield case, dtype, model


def assignments(wheel: Path, files: list[Path], scratch: Path) -> list[list[tuple[str, str]] | str]:
    build_stubs(wheel / "onnxruntime/capi/libonnxruntime_providers_cuda.so", scratch)
    environment = {**os.environ, "PYTHONPATH": str(wheel), "LD_LIBRARY_PATH": str(scratch)}
    command = [sys.executable, Path(tools.__file__).with_name("cuda_assignments.py"), *files]
    return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "wheel", type=Path, help="a folder made by `pip install --no-deps --target DIR onnxruntime-gpu`"
    )
    parser.add_argument("patterns", nargs="*", default=["*"], help="the names of the cases to check")
    parser.add_argument("--every-case", action="store_true", help="convert all of a kernel's cases, not one")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    make_exports_quick()
    cases = [case for case in CASES if any(fnmatch.fnmatch(case.name, pattern) for pattern in arguments.patterns)]
    with tempfile.TemporaryDirectory() as scratch:
        files, failed = {}, 0
        for index, (case, dtype, model) in enumerate(graphs(cases, arguments.every_case)):
            onnx.save(behind_a_layer(model), file := Path(scratch, f"{index}.onnx"))
            files[file] = case.name, str(dtype).removeprefix("torch.")
        for file, found in zip(files, assignments(arguments.wheel, list(files), Path(scratch)), strict=True):
            name, dtype = files[file]
            if problem := found if isinstance(found, str) else sorted(misplaced(name, onnx.load(file), found)):
                failed += 1
                print(f"{name} in {dtype}: {problem}")
    print(f"placement: {len(files) - failed} passed, {failed} failed")
    return int(failed > 0 or not cases)


if __name__ == "__main__":
    sys.exit(main())
