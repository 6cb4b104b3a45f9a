"""Where a command may write, and writing there as `cp` would."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch

from faithful_ops.diagnose.files import BadFileError


def _is_same(a: Path, b: Path) -> bool:
    return a.samefile(b) if a.exists() and b.exists() else a.resolve() == b.resolve()


def destination(text: str, taken: Iterable[tuple[Path, str]], default_name: str | None = None) -> Path:
    """The file that `text` names. Refuses before the work, not after it, what cannot or must not be written.

    `taken` has the files to keep, each with what it is. A folder stands for `default_name` inside it.
    """
    path = Path(text)
    if default_name and path.is_dir():
        path /= default_name
    elif not path.is_dir() and os.path.basename(text) in ("", "."):
        raise BadFileError(f"Cannot write {text}: there is no such folder.")
    for other, role in taken:
        if _is_same(path, other) and (path.is_file() or not path.exists()):
            raise BadFileError(f"Cannot write {path}: it is {role}. Name another file.")
    reasons = {
        "it is a folder": path.is_dir(),
        "its folder does not exist": not path.parent.is_dir(),
        "it is a link to a file that does not exist": path.is_symlink() and not path.exists(),
        "permission is denied": not os.access(path if path.exists() else path.parent, os.W_OK),
    }
    if reason := next((reason for reason, applies in reasons.items() if applies), None):
        raise BadFileError(f"Cannot write {path}: {reason}.")
    return path


def _put(written: Path, path: Path) -> None:
    """A rename cannot leave half a file, so it is used wherever the result is the same as that of a copy."""
    if path.exists():
        old, new = path.stat(), written.stat()
        same = (old.st_dev, old.st_uid, old.st_gid, old.st_nlink) == (new.st_dev, new.st_uid, new.st_gid, 1)
        if not (path.is_file() and same and os.access(path.resolve().parent, os.W_OK)):
            with written.open("rb") as source, path.open("wb") as sink:
                shutil.copyfileobj(source, sink)
            return
        shutil.copymode(path, written)
    os.replace(written, path.resolve())


def save_whole(program: "torch.onnx.ONNXProgram", path: Path) -> None:
    """The whole file is made first, so that a failure leaves the old one as it was."""
    is_stream, real = path.exists() and not path.is_file(), path.resolve()
    beside = None if is_stream or not os.access(real.parent, os.W_OK) else real.parent
    with tempfile.TemporaryDirectory(dir=beside, prefix=".faithful-ops-") as folder:
        # The suffix chooses the format, and any but .onnx may stand for text.
        main = Path(folder, f"{'model' if is_stream else real.name.removesuffix('.onnx')}.onnx")
        program.save(main, external_data=False)
        # Past 2 GB the weights are a second file, which goes first.
        for data in set(Path(folder).iterdir()) - {main}:
            if beside is None:
                raise BadFileError(f"Cannot write {path}: a model of this size needs a second file beside it.")
            _put(data, beside / data.name)
        _put(main, path)
