"""Run every row of the table on ONNX Runtime's ARM64 build.    usage: python -m tests.commands.arm FOLDER

The build is first installed in that folder, if it is not there. `tools/arm64.py` says what that needs.
"""

import os
import sys
from pathlib import Path

import pytest

from tests.targets import arm
from tools.arm64 import install

if __name__ == "__main__":
    install(folder := Path(sys.argv[1]).resolve())
    os.environ.update({arm.FOLDER: str(folder), arm.SHARE: "1"})
    sys.exit(pytest.main([str(Path(__file__).parents[1] / "test_parity.py"), "-n", "auto", "-k", "default-arm"]))
