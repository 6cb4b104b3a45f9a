"""Writing a saved folder, in ONNX's own test layout. `replay.py` reads it."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch

from faithful_ops.diagnose import files
from faithful_ops.diagnose.calls import as_real, file_inputs
from faithful_ops.diagnose.files import BadFileError
from faithful_ops.diagnose.saved import replay
from faithful_ops.diagnose.saved.replay import MANIFEST, MODEL

SCRIPT = "replay.py"


@dataclass(frozen=True)
class Expected:
    """One result, and the error that it is allowed. With no `rule` and no `tensors`, it must have these bits."""

    name: str
    value: torch.Tensor
    rule: Mapping[str, Any] = field(default_factory=dict)
    tensors: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The error that each value is "allowed", and the "exact" values, from which it may be as far."""


@dataclass(frozen=True)
class SavedRun:
    label: str
    inputs: Sequence[torch.Tensor]
    results: Sequence[Expected]
    after: int | None = None
    """The run that leaves the state which this one starts from."""
    is_made_up: bool = False
    """It is at a size that `verify` chose, so only other values than eager's count against the file."""


@dataclass(frozen=True)
class Facts:
    title: str
    state: int = 0
    """So many of the last inputs and outputs are the state."""
    findings: Sequence[str] = ()
    """What fails this very file, though its results need not show it."""
    findings_on_cpu: Sequence[str] = ()
    """Why it must not be loaded with the CPU provider's optimisations."""
    default_settings: bool = False
    """It is to hold with a provider's own settings, such as TF32."""


def _own_files(folder: Path) -> set[Path]:
    """Those of an earlier save. A model that has been put in the place of the saved one is not among them."""
    try:
        manifest = replay.read_manifest(folder)
    except replay.CannotRunError:
        return set()
    models = {folder / name: checksum for name, checksum in manifest.get("model_files", {}).items()}
    own = {folder / name for name in (MANIFEST, SCRIPT, *manifest.get("data_files", ()))}
    own |= {path for path, checksum in models.items() if path.is_file() and replay.checksum(path) == checksum}
    return {*own, *(path.parent for path in own)}


def require_free(folder: Path, inputs: Iterable[Path] = ()) -> None:
    """The folder must be new or empty, or hold an earlier save and nothing else."""
    real = folder.resolve()
    nearest = next(path for path in (real, *real.parents) if path.exists())
    if inside := next((path for path in inputs if path.resolve().is_relative_to(real)), None):
        raise BadFileError(f"Cannot save in {folder}: {inside} would be inside it. Name another folder.")
    if not nearest.is_dir():
        raise BadFileError(f"Cannot save in {folder}: {nearest} is not a folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise BadFileError(f"Cannot save in {folder}: permission is denied.")
    own = _own_files(folder)
    if other := next((path for path in folder.rglob("*") if path not in own or path.is_symlink()), None):
        raise BadFileError(f"Cannot save in {folder}: it holds other things, such as {other}. Name a new folder.")


def _write_tensor(tensor: torch.Tensor, name: str, path: Path) -> None:
    tensor = as_real(tensor).contiguous()
    is_bfloat16 = tensor.dtype == torch.bfloat16
    array = tensor.view(torch.int16).numpy().view(replay.bfloat16()) if is_bfloat16 else tensor.numpy()
    onnx.save_tensor(onnx.numpy_helper.from_array(np.asarray(array), name), path)


def _write_run(run: SavedRun, graph: onnx.GraphProto, folder: Path) -> dict[str, Any]:
    folder.mkdir()
    for index, (spec, tensor) in enumerate(zip(file_inputs(graph), run.inputs, strict=True)):
        _write_tensor(tensor, spec.name, folder / f"input_{index}.pb")
    for index, (spec, result) in enumerate(zip(graph.output, run.results, strict=True)):
        for kind, tensor in {"output": result.value, **result.tensors}.items():
            _write_tensor(tensor, spec.name, folder / f"{kind}_{index}.pb")
    rules = [{"name": x.name, "files": list(x.tensors), "samples": [], **x.rule} for x in run.results]
    return vars(run) | {"inputs": len(run.inputs), "results": rules}


def write_manifest(folder: Path, content: Mapping[str, Any]) -> None:
    """And the script beside it."""
    whole = {"format": replay.FORMAT, **content}
    (folder / MANIFEST).write_text(json.dumps(whole | {"sha256": replay.seal(whole)}, indent=1), encoding="utf-8")
    shutil.copyfile(replay.__file__, folder / SCRIPT)


def _fill(folder: Path, model: Path, runs: Iterable[SavedRun], facts: Facts) -> None:
    def checksums(pattern: str) -> dict[str, str]:
        return {path.relative_to(folder).as_posix(): replay.checksum(path) for path in sorted(folder.glob(pattern))}

    proto = files.read_onnx(model)
    if files.weight_files(proto, model):
        ir.save(files.loaded(model), folder / MODEL, external_data=f"{MODEL}.data")
    else:
        shutil.copyfile(model, folder / MODEL)
    saved = [_write_run(run, proto.graph, folder / f"test_data_set_{number}") for number, run in enumerate(runs)]
    sums = {"model_files": checksums(f"{MODEL}*"), "data_files": checksums("*/*.pb")}
    write_manifest(folder, {**vars(facts), "runs": saved, **sums})


def write_folder(folder: Path, model: Path, runs: Iterable[SavedRun], facts: Facts) -> None:
    """All is written before an earlier save goes, so that a failure leaves that as it was."""
    require_free(folder)
    folder.mkdir(parents=True, exist_ok=True)
    old = list(folder.iterdir())
    with tempfile.TemporaryDirectory(dir=folder, prefix=".faithful-ops-") as scratch:
        (new := Path(scratch, "new")).mkdir()
        _fill(new, model, runs, facts)
        for path in old:
            path.rename(Path(scratch, path.name))
        for path in list(new.iterdir()):
            path.rename(folder / path.name)
