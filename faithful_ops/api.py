"""The public ways to turn the overrides on."""

import os
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any

import torch

from faithful_ops import finishing, pipeline
from faithful_ops.frontend import isolation, private
from faithful_ops.frontend.observer import Observer
from faithful_ops.frontend.options import Families, Options
from faithful_ops.frontend.request import Request
from faithful_ops.registration import registered, set_registered
from faithful_ops.registry import Entry, catalogue, import_all

import_all("faithful_ops.ops")


class Registration:
    """What `register` returns. Leaving it as a `with` block brings back the state before the call."""

    def __init__(self, before: Options | None) -> None:
        self._before = before

    def __enter__(self) -> "Registration":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        set_registered(self._before)


def register(
    *, only: Families = None, skip: Families = None, reference: str = "opmath", target: str = "cpu"
) -> Registration:
    """Make every later `torch.onnx.export(..., dynamo=True)` in this process faithful.

    Args:
        only: The families to turn on. The default is all of them.
        skip: The families to leave off.
        reference: Whose half-precision scalars to follow where PyTorch's devices differ:
            "opmath" (the documented rule, and CUDA's) or "cpu".
        target: Who will run the file: "cpu", "cuda", "webgpu", "openvino" or "opencv". docs/targets.md compares them.

    A later call replaces the options of an earlier one.
    """
    return Registration(set_registered(Options.parse(only, skip, reference, target)))


def unregister() -> None:
    """Restore the stock exporter."""
    set_registered(None)


def export(
    model: Any,
    args: Any = (),
    f: str | os.PathLike[str] | None = None,
    *,
    only: Families = None,
    skip: Families = None,
    reference: str = "opmath",
    target: str = "cpu",
    **kwargs: Any,
) -> "torch.onnx.ONNXProgram":
    """`torch.onnx.export(..., dynamo=True)`, with the overrides on for this call and this thread."""
    if not kwargs.pop("dynamo", True):
        raise ValueError("faithful_ops reaches only the dynamo exporter; leave out dynamo=False.")
    return pipeline.export(Request(model, args, f, **kwargs), Options.parse(only, skip, reference, target))


def lower(
    program: torch.export.ExportedProgram,
    *,
    only: Families = None,
    skip: Families = None,
    reference: str = "opmath",
    target: str = "cpu",
    opset_version: int | None = None,
    custom_translation_table: Mapping[Any, Any] | None = None,
) -> torch.export.ExportedProgram:
    """A program for `torch.onnx.export(..., custom_translation_table=translation_table(), optimize=False)`.

    The first four options are those of `register`, and the last two those of `torch.onnx.export`. Nothing of torch is
    patched, and `program` is left as it is. Pass the result of the export to `finish`.
    """
    if not isinstance(program, torch.export.ExportedProgram):
        raise TypeError(f"lower takes the result of torch.export.export, and not a {type(program).__name__}.")
    options = Options.parse(only, skip, reference, target)
    with isolation.alone():
        return pipeline.lower(program, options, opset_version, custom_translation_table, Observer())


def finish(onnx_program: "torch.onnx.ONNXProgram", *, optimize: bool = True) -> "torch.onnx.ONNXProgram":
    """Complete the export of a lowered program, in place, with the options that `lower` had.

    It runs the passes and the safe optimiser, and writes the guards and the metadata.
    """
    finishing.finish(onnx_program, optimize)
    return onnx_program


class _Function(torch.nn.Module):
    """Takes the keyword arguments last, by position: torch.export has no dynamic shapes for `**kwargs`."""

    def __init__(self, function: Callable[..., Any], keywords: list[str]) -> None:
        super().__init__()
        self.function, self.keywords = function, keywords
        self.eval()

    def forward(self, *args: Any) -> Any:
        count = len(args) - len(self.keywords)
        return self.function(*args[:count], **dict(zip(self.keywords, args[count:], strict=True)))


def dynamo_export(model: Any, /, *args: Any, export_options: Any = None, **kwargs: Any) -> "torch.onnx.ONNXProgram":
    """A faithful export, called as `torch.onnx.dynamo_export` was: the model's own arguments follow it.

    It uses the options of `register`, or the defaults if that is off. If `export_options` has a true
    `dynamic_shapes`, every size that can be is dynamic.
    """
    if not isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        model, args, kwargs = _Function(model, list(kwargs)), (*args, *kwargs.values()), {}
    shapes = None
    if getattr(export_options, "dynamic_shapes", False):
        shapes = torch.export.ShapesCollection()
        for leaf in private.tree_leaves((args, kwargs)):
            if isinstance(leaf, torch.Tensor):
                shapes[leaf] = dict.fromkeys(range(leaf.ndim), torch.export.Dim.AUTO)
    options = registered() or Options.parse(None, None, "opmath")
    return export(
        model,
        # The exporter takes a dict in last place for the keyword arguments, unless it is given some.
        (*args, {}) if args and isinstance(args[-1], dict) and not kwargs else args,
        only=options.families,
        reference=options.reference,
        target=options.target,
        kwargs=kwargs,
        dynamic_shapes=None if shapes is None else shapes.dynamic_shapes(model, args, kwargs),
        verbose=False,
    )


def translation_table(
    *, only: Families = None, skip: Families = None, reference: str = "opmath", target: str = "cpu"
) -> dict[Callable[..., Any], Callable[..., Any]]:
    """The kernels as a dict for `torch.onnx.export(..., custom_translation_table=)`.

    It gives all of a program from `lower`. Of any other it reaches the ops on real tensors, one at a time.
    """
    return pipeline.translation_table(Options.parse(only, skip, reference, target))


def kernels() -> tuple[Entry, ...]:
    """Every override: its ATen op, family and function, what it fixes, and its error bound."""
    return catalogue()
