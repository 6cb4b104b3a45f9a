"""Check, with no GPU, that ONNX Runtime's CUDA provider takes the data path of every parity case.

This is a placement check: each graph is loaded, and none is run. It says nothing about values.
"""

import argparse
import copy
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

from tools.cuda_stubs import build_stubs
from tools.quick_exports import cache_torchlib_signatures

# The only ops on the data path that may run on the CPU, and in which cases.
EXCEPTIONS = {
    "DFT": "*",  # CUDA has none, and only a transform of dynamic length uses it.
    "MatMul": "addmm/integers",  # CUDA has no integer product, in PyTorch either.
    "ArgMax": "math/amax",  # Of integers, which CUDA's kernel does not take. A float would lose their low bits.
    "ArgMin": "math/amin",
    "ReduceProd": "reduce/dtype",  # Of int64, likewise.
    # The stock translation of a split into chunks of dynamic size, and what reads its result.
    **dict.fromkeys(("SplitToSequence", "SequenceAt", "Mul"), "rewrite/dynamic-split"),
}


def data_nodes(graph: onnx.GraphProto, data: set[str]) -> Iterator[onnx.NodeProto]:
    """The nodes that read the values of the model's inputs. Work on shapes belongs on the CPU."""
    for node in graph.node:
        subgraphs = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        for subgraph in subgraphs:
            yield from data_nodes(subgraph, data | {value.name for value in subgraph.input[2:]})
        if subgraphs or (node.op_type not in ("Shape", "Size") and data.intersection(node.input)):
            data.update(node.output)
            yield node


def behind_a_layer(model: onnx.ModelProto) -> onnx.ModelProto:
    """Put a node after each input. The runtime keeps a node on the CPU if it reads only inputs and sizes."""
    model = copy.deepcopy(model)
    for value in model.graph.input:
        outer = f"{value.name}.outer"
        model.graph.node.insert(0, onnx.helper.make_node("Identity", [outer], [value.name], outer))
        value.name = outer
    return model


def misplaced(name: str, model: onnx.ModelProto, on_cpu: list[tuple[str, str]]) -> set[str]:
    """The op types that the CPU runs on data, exceptions aside."""
    data = {node.name for node in data_nodes(model.graph, {value.name for value in model.graph.input})}
    return {op for node, op in on_cpu if node in data and not fnmatch.fnmatch(name, EXCEPTIONS.get(op, ""))}


def assignments(wheel: Path, files: list[Path], scratch: Path) -> list[list[tuple[str, str]] | str]:
    build_stubs(wheel / "onnxruntime/capi/libonnxruntime_providers_cuda.so", scratch)
    environment = {**os.environ, "PYTHONPATH": str(wheel), "LD_LIBRARY_PATH": str(scratch)}
    command = [sys.executable, Path(__file__).with_name("cuda_assignments.py"), *files]
    return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "wheel", type=Path, help="a folder made by `pip install --no-deps --target DIR onnxruntime-gpu`"
    )
    parser.add_argument("patterns", nargs="*", default=["*"], help="the names of the cases to check")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    cache_torchlib_signatures()
    from tests.cases import CASES
    from tests.harness import exported

    cases = [case for case in CASES if any(fnmatch.fnmatch(case.name, pattern) for pattern in arguments.patterns)]
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, f"{index}.onnx") for index in range(len(cases))]
        for case, file in zip(cases, files, strict=True):
            onnx.save(behind_a_layer(exported(case)), file)
        failed = 0
        for case, file, found in zip(cases, files, assignments(arguments.wheel, files, Path(scratch)), strict=True):
            problem = found if isinstance(found, str) else sorted(misplaced(case.name, onnx.load(file), found))
            if problem:
                failed += 1
                print(f"{case.name}: {problem}")
    print(f"placement: {len(cases) - failed} passed, {failed} failed")
    return int(failed > 0 or not cases)


if __name__ == "__main__":
    sys.exit(main())
