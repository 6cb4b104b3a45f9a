"""Rewrite faithful_ops/targets/cuda/kernel_table.py from the installed onnxruntime-gpu wheel. It needs no GPU.

    python -m tools.cuda_table

The library never reads the registry itself: with that wheel, the call crashes unless TensorRT loads too.
"""

import importlib.util
import os
import subprocess
import sys
import tempfile
import textwrap
from collections import defaultdict
from pathlib import Path

import onnx

from tools.cuda_stubs import build_stubs

TARGET = Path(__file__).parents[1] / "faithful_ops" / "targets" / "cuda" / "kernel_table.py"
OLDEST_OPSET, OPEN_ENDED = 18, 2**31 - 1
CODES = {
    "bool": "b", "int8": "i8", "int16": "i16", "int32": "i32", "int64": "i64", "uint8": "u8", "uint16": "u16",
    "uint32": "u32", "uint64": "u64", "bfloat16": "bf16", "float16": "f16", "float": "f32", "double": "f64",
}  # fmt: skip
TEMPLATE = '''"""The kernels of onnxruntime-gpu for standard ops. Written by `python -m tools.cuda_table`."""

VERSION = "{version}"

# An op, the first and last of its versions, and the types of each type parameter. "*" is all of them.
TABLE = """\\
{table}"""

# Ops that are defined by simpler ones, but that the CPU provider takes whole if CUDA does not.
KEPT_WHOLE = """\\
{whole}
""".split()  # noqa: SIM905
'''


def is_current(kernel):
    if kernel.domain != "" or not onnx.defs.has(kernel.op_name):
        return False
    existed = onnx.defs.has(kernel.op_name, OLDEST_OPSET)
    return not existed or kernel.version_range[1] >= onnx.defs.get_schema(kernel.op_name, OLDEST_OPSET).since_version


def spelled(name, codes):
    return f"{name}={'*' if len(codes) == len(CODES) else ','.join(code for code in CODES.values() if code in codes)}"


def table(kernels):
    rows = defaultdict(set)
    for kernel in kernels:
        first, last = kernel.version_range
        constraints = [
            (name, {CODES[t[7:-1]] for t in types if t[7:-1] in CODES})
            for name, types in sorted(kernel.type_constraints.items())
            if any(t.startswith("tensor(") for t in types)
        ]
        if all(codes for _, codes in constraints):
            # Kernels that differ in their first type alone share a line.
            (name, codes), *others = constraints or [("", set())]
            others = " ".join(spelled(*constraint) for constraint in others)
            rows[kernel.op_name, first, first if last == OPEN_ENDED else last, name, others] |= codes
    return "".join(
        " ".join(filter(None, (op, f"{first}-{last}", name and spelled(name, codes), others))) + "\n"
        for (op, first, last, name, others), codes in sorted(rows.items())
    )


def write():
    import onnxruntime as ort

    kernels = list(filter(is_current, ort.capi.onnxruntime_pybind11_state.get_all_opkernel_def()))
    schemas = {k.op_name: onnx.defs.get_schema(k.op_name) for k in kernels if k.provider == "CPUExecutionProvider"}
    whole = sorted(op for op, s in schemas.items() if s.has_function or s.has_context_dependent_function)
    cuda = table(k for k in kernels if k.provider == "CUDAExecutionProvider")
    text = TEMPLATE.format(version=ort.__version__, table=cuda, whole=textwrap.fill(" ".join(whole), 116))
    TARGET.write_text(text, encoding="utf-8")


def symbols(library, *flags):
    listing = subprocess.run(["nm", "-D", *flags, library], check=True, capture_output=True, text=True).stdout
    return {line.split()[-1].split("@")[0] for line in listing.splitlines()}


def main():
    libraries = Path(importlib.util.find_spec("onnxruntime").origin).parent / "capi"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        build_stubs(libraries / "libonnxruntime_providers_cuda.so", folder)
        missing = symbols(libraries / "libonnxruntime_providers_tensorrt.so", "--undefined-only")
        missing -= {symbol for stub in folder.glob("*.so.*[0-9]") for symbol in symbols(stub, "--defined-only")}
        names = sorted(
            symbol for symbol in missing if symbol.startswith(("cu", "__cuda", "create", "getInfer", "getPlugin"))
        )
        (folder / "rest.c").write_text("".join(f"long {symbol}() {{ return 0; }}\n" for symbol in names))
        for library in ("libnvinfer.so.10", "libnvonnxparser.so.10", "libcudnn.so.9"):
            flags = ["-shared", "-fPIC", f"-Wl,-soname,{library}" + ",--default-symver" * ("cudnn" in library)]
            subprocess.run(["gcc", *flags, "-o", folder / library, folder / "rest.c"], check=True)
        environment = {**os.environ, "LD_LIBRARY_PATH": name, "LD_PRELOAD": str(folder / "libnvinfer.so.10")}
        subprocess.run([sys.executable, "-m", __spec__.name, "--stubbed"], env=environment, check=True)


if __name__ == "__main__":
    write() if "--stubbed" in sys.argv else main()
