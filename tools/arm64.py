"""ONNX Runtime's ARM64 build under QEMU, on a core that has float16 arithmetic.

    python -m tools.arm64 FOLDER

installs it in that folder. That needs `micromamba`, and Debian's qemu-user-static, libc6-arm64-cross and
libstdc++6-arm64-cross.
"""

import os
import subprocess
import sys
from pathlib import Path

_PYTHON = "3.11"
_LIBRARIES = Path("/usr/aarch64-linux-gnu/lib")
# A saved folder's replay.py needs onnx, which needs the last three.
_PACKAGES = ("numpy", "onnxruntime", "onnx", "protobuf", "ml_dtypes", "typing_extensions")
# What Linux reports for a Neoverse N1, as in Graviton 2. The features fphp and asimdhp are its float16 arithmetic.
_CORE = {
    "Features": "fp asimd atomics fphp asimdhp cpuid asimdrdm asimddp",
    "CPU implementer": "0x41",
    "CPU architecture": "8",
    "CPU variant": "0x3",
    "CPU part": "0xd0c",
    "CPU revision": "1",
}


def python_in(folder: Path) -> list[str]:
    """The command that starts the emulated interpreter, apart from the host's packages."""
    interpreter = folder / "python" / "bin" / f"python{_PYTHON}"
    return ["qemu-aarch64-static", "-cpu", "neoverse-n1", "-L", str(folder / "root"), str(interpreter), "-I"]


def install(folder: Path) -> None:
    """Does nothing if the folder has it already."""
    prefix, processors = folder / "python", folder / "root" / "proc" / "cpuinfo"
    if processors.exists():
        return
    create = ["micromamba", "create", "--quiet", "--yes", "--no-pyc", "--platform", "linux-aarch64"]
    subprocess.run([*create, "-c", "conda-forge", "--prefix", str(prefix), f"python={_PYTHON}"], check=True)
    wheels = ["--platform", "manylinux_2_28_aarch64", "--python-version", _PYTHON, "--only-binary", ":all:"]
    packages = ["--target", str(prefix / "lib" / f"python{_PYTHON}" / "site-packages"), *_PACKAGES]
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", *wheels, *packages], check=True)
    # QEMU looks for a file under this root first, so the runtime reads these features and not the host's.
    processors.parent.mkdir(parents=True)
    (folder / "root" / "lib").symlink_to(_LIBRARIES)
    cores = ({"processor": number, **_CORE} for number in range(os.cpu_count() or 1))
    processors.write_text("".join("".join(f"{key} : {x}\n" for key, x in core.items()) + "\n" for core in cores))


if __name__ == "__main__":
    install(Path(sys.argv[1]).resolve())
