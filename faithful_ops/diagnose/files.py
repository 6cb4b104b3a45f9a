"""Reading models from files, with one clear line for each way in which a file can be wrong."""

import importlib.machinery
import importlib.util
import itertools
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir
import torch
from google.protobuf.message import DecodeError

from faithful_ops.diagnose import places
from faithful_ops.diagnose.progress import quietly

_KINDS = "A model is a .pt2 file from torch.export.save, or file.py:function."
_RETURNS = "(model, args), (model, args, kwargs), or a dict of model, args, kwargs, dynamic_shapes and more_inputs"
_FUNCTION = re.compile(r"(.+):(\w+)(?:\(\))?")
_KEYS = {"model", "args", "kwargs", "dynamic_shapes", "more_inputs"}

Exported: TypeAlias = "str | os.PathLike[str] | onnx.ModelProto | torch.onnx.ONNXProgram"


class BadFileError(ValueError):
    """The message is one line, and names the file."""


def existing(path: Path) -> Path:
    if not path.is_file():
        raise BadFileError(f"{path} is a folder, not a file." if path.is_dir() else f"{path}: no such file.")
    return path


def read_onnx(path: Path) -> onnx.ModelProto:
    """The model without the weights that it keeps in other files."""
    try:
        model = onnx.load(existing(path), format="protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output or not model.opset_import:
        raise BadFileError(f"{path} is not an ONNX file, or is cut short.")
    for data, end in weight_files(model, path).items():
        if not data.is_file() or data.stat().st_size < end:
            raise BadFileError(f"{path} keeps its weights in {data}, which is missing or cut short.")
    return model


def loaded(model: Exported) -> ir.Model:
    if isinstance(model, str | os.PathLike):
        read = ir.from_proto(read_onnx(path := Path(model)))
        ir.external_data.set_base_dir(read.graph, path.parent)
        return read
    if isinstance(model, onnx.ModelProto):
        return ir.from_proto(model)
    if not isinstance(model, torch.onnx.ONNXProgram):
        raise TypeError(f"The model must be a path, a ModelProto or an ONNXProgram, not {type(model).__name__}.")
    return model.model


def weight_files(model: onnx.ModelProto, path: Path) -> dict[Path, int]:
    """The other files that hold a model's weights, and how many bytes each must have."""
    found: dict[Path, int] = {}
    for tensor in model.graph.initializer:
        if stored := {entry.key: entry.value for entry in tensor.external_data}:
            data, end = path.parent / stored["location"], int(stored.get("offset", 0)) + int(stored.get("length", 0))
            found[data] = max(found.get(data, 0), end)
    return found


def _require_intact(archive: zipfile.ZipFile, path: Path) -> None:
    """torch does not look at the checksums, and would load weights with a flipped bit."""
    # After `set_crc32_options(False)`, torch writes none.
    if not any(member.CRC for member in archive.infolist()):
        return
    try:
        damaged = archive.testzip()
    except (RuntimeError, EOFError, ValueError, OSError, zlib.error):  # the bit may be one of a header
        damaged = "a header"
    if damaged:
        raise BadFileError(f"{path} is damaged: {damaged} does not match its checksum. Copy or save it again.")


def _read_program(path: Path) -> torch.export.ExportedProgram:
    with existing(path).open("rb") as file:
        if file.read(2) != b"PK":
            hint = " To judge an ONNX file, give it to verify as --onnx." if path.suffix.lower() == ".onnx" else ""
            raise BadFileError(f"{path} is not a saved program. {_KINDS}{hint}")
        try:
            names = (archive := zipfile.ZipFile(file)).namelist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            raise BadFileError(f"{path} is cut short or damaged.") from None
        if not any(name.endswith(("archive_format", "serialized_exported_program.json")) for name in names):
            raise BadFileError(f"{path} is not from torch.export.save, though it may be from torch.save. {_KINDS}")
        _require_intact(archive, path)
        file.seek(0)
        try:
            with quietly():
                return torch.export.load(file)
        except Exception as error:
            raise BadFileError(
                f"torch {torch.__version__} cannot load {path}. It may be damaged, come from another version of "
                f"torch, or use an op or a class that has to be imported first ({places.summary(error)})"
            ) from None


def _imported(source: Path) -> ModuleType:
    """Under its own name and beside its neighbours, or as a part of its package if it is in one."""
    packages = list(itertools.takewhile(lambda folder: (folder / "__init__.py").is_file(), source.parents))
    sys.path[:0] = [str(source.parent), *(str(folder.parent) for folder in packages[-1:])]
    name = ".".join([*(folder.name for folder in reversed(packages)), source.stem.replace(".", "_")])
    name = f"{name}_" if name in sys.modules else name
    loader = importlib.machinery.SourceFileLoader(name, str(source))
    module = sys.modules[name] = importlib.util.module_from_spec(importlib.util.spec_from_loader(name, loader))  # type: ignore[arg-type]
    loader.exec_module(module)
    return module


def _call(path: Path, name: str) -> Any:
    source = existing(path).resolve()
    if b"\0" in source.read_bytes():
        raise BadFileError(f"{path} is not valid Python. If it is UTF-16 text, save it as UTF-8.")
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        module = _imported(source)
        if callable(function := getattr(module, name, None)) and not isinstance(function, torch.nn.Module):
            return function()
    except SyntaxError as error:
        raise BadFileError(f"{path} is not valid Python, which is UTF-8 unless it says otherwise: {error}") from None
    except (Exception, SystemExit) as error:
        place = places.of_stack(places.frames_of(error, within=source.parent), None)
        raise BadFileError(f"{place.line or path} raised {places.summary(error)}") from None
    finally:
        sys.argv = arguments
    raise BadFileError(f"{path} has no function named {name}.")


def model_file(spec: str) -> Path:
    """The file that a command line's MODEL is read from."""
    named = _FUNCTION.fullmatch(spec)
    return Path(spec if named is None or Path(spec).exists() else named[1])


def read_model(spec: str) -> dict[str, Any]:
    """The arguments of `verify` that a command line's MODEL stands for."""
    named = _FUNCTION.fullmatch(spec)
    if named is None or Path(spec).exists():
        if spec.rstrip(":").lower().endswith(".py"):
            path = existing(Path(spec.rstrip(":")))
            raise BadFileError(f"Name the function that returns the model and its inputs, as in {path}:build.")
        return {"model": _read_program(Path(spec))}
    result = _call(Path(named[1]), named[2])
    if isinstance(result, torch.export.ExportedProgram):
        return {"model": result}
    if isinstance(result, tuple | list) and len(result) in (2, 3):
        result = dict(zip(("model", "args", "kwargs"), result, strict=False))
    if (
        not isinstance(result, Mapping)
        or not set(result) <= _KEYS
        or not isinstance(result.get("model"), torch.nn.Module | torch.export.ExportedProgram)
        or not isinstance(result.get("kwargs") or {}, Mapping)
    ):
        raise BadFileError(f"{spec} must return {_RETURNS}.")
    return dict(result)
