"""Do-nothing NVIDIA libraries, against which the onnxruntime-gpu wheel loads on a machine with no GPU.

A session made this way shows where each node is placed. What it computes means nothing.
"""

import re
import subprocess
from pathlib import Path

# Every other function returns 0, which means success.
_BODIES = {
    "cudaGetDeviceCount": "(int *n) { *n = 1; return 0; }",
    "cudaGetDevice": "(int *n) { *n = 0; return 0; }",
    "cudaRuntimeGetVersion": "(int *n) { *n = 13000; return 0; }",
    "cudaDriverGetVersion": "(int *n) { *n = 13000; return 0; }",
    "cudaDeviceGetAttribute": "(int *n) { *n = 8; return 0; }",
    # Every field from the name's end on is 8: compute capability 8.8, and no limit of zero to divide by.
    "cudaGetDeviceProperties": "(int *p) { for (int i = 0; i < 180; i++) p[i] = i < 64 ? 0 : 8; return 0; }",
    "cudaMemGetInfo": "(size_t *free, size_t *total) { *free = *total = 1ul << 34; return 0; }",
    "cudaMalloc": "(void **p, size_t n) { return posix_memalign(p, 256, n); }",
    "cudaMallocHost": "(void **p, size_t n) { return posix_memalign(p, 256, n); }",
    "cudaMemcpy": "(void *to, void *from, size_t n) { memmove(to, from, n); return 0; }",
    "cudaMemcpyAsync": "(void *to, void *from, size_t n) { memmove(to, from, n); return 0; }",
    "cudaFree": "(void *p) { free(p); return 0; }",
    "cudaFreeHost": "(void *p) { free(p); return 0; }",
}
_PREFIXES = {
    "libcublasLt": "cublasLt",
    "libcublas": "cublas(?!Lt)",
    "libcudart": "(__)?cuda",
    "libcuda": "cu[A-Z]",
    "libcudnn": "cudnn",
    "libcufft": "cufft",
    "libcurand": "curand",
    "libnvrtc": "nvrtc",
}


def _output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def build_stubs(provider_library: Path, folder: Path) -> None:
    """Write into `folder` each NVIDIA library that ONNX Runtime's CUDA provider links to. Needs gcc and binutils."""
    symbols = [line.split()[-1] for line in _output("nm", "-D", "--undefined-only", provider_library).splitlines()]
    for library in re.findall(r"NEEDED.*\[(lib(?:cu|nv).*)\]", _output("readelf", "-d", provider_library)):
        names = [symbol.split("@")[0] for symbol in symbols if re.match(_PREFIXES[library.split(".")[0]], symbol)]
        source = folder / f"{library}.c"
        functions = (f"int {name}{_BODIES.get(name.removesuffix('_v2'), '() { return 0; }')}" for name in names)
        source.write_text("\n".join(["#include <stdlib.h>", "#include <string.h>", *functions, ""]), encoding="utf-8")
        # NVIDIA versions each symbol with its library's name.
        _output("gcc", "-shared", "-fPIC", f"-Wl,-soname,{library},--default-symver", "-o", folder / library, source)
