"""What a model's code needs around it to be traced. Some needs show only in a trace, which then starts again."""

import contextlib
import functools
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from faithful_ops.frontend import numbers, private, shortcuts
from faithful_ops.frontend.detours import Detours
from faithful_ops.frontend.gradients import takes_a_gradient
from faithful_ops.frontend.guards.assumptions import is_model
from faithful_ops.frontend.loops.rolling import Rolling, is_at_a_loop
from faithful_ops.frontend.options import Options
from faithful_ops.frontend.patching import around_forward, patched
from faithful_ops.frontend.paths.log import is_query
from faithful_ops.frontend.sparse_weights import SparseWeights
from faithful_ops.onnx.graph import DOUBLE
from faithful_ops.ops.attention.encoders import padding_as_in_inference
from faithful_ops.ops.detection.regions import keypoints, paste_masks
from faithful_ops.ops.detection.suppression import suppress_by_class
from faithful_ops.ops.recurrent.filters import filter_in_place

_WITHOUT_LOOPS: dict[str, Callable[..., Any]] = {
    "filter_samples": filter_in_place,
    "batched_nms": suppress_by_class,
    "nms_of_many": suppress_by_class,
    "paste_masks": paste_masks,
    "find_keypoints": keypoints,
}


class StartAgain(BaseException):
    """No `except Exception`, in the model or in torch, must catch it."""


def _convert_in_the_graph(_: Any, module: torch.nn.Module, convert: Callable[..., Any], recurse: bool = True) -> Any:
    for part in module.modules() if recurse else [module]:
        for table in private.own_weights(part):
            table.update({name: convert(x) for name, x in table.items() if x is not None})
    return module


def _always_stretched(original: Callable[..., Any], input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if (mask := kwargs.get("mask")) is not None and mask.layout == torch.strided and mask.ndim <= input.ndim:
        kwargs["mask"] = mask.expand(input.shape)
    return original(input, *args, **kwargs)


_ON_DEMAND: dict[str, tuple[str, Callable[..., Any]]] = {
    "mask_of_input": ("arguments", _always_stretched),
    "convert_module": ("missing", _convert_in_the_graph),
}
"""Functions that few models call, each with its family and patch. The trace starts again with the patch if one does."""
_BY_FUNCTION = {re.split("[:.]", private.PATCHED[name])[-1]: name for name in _ON_DEMAND}
"""By the bare name, since a frame does not name its class."""
_MOST_FRAMES = 12
"""Between such a function and us lie only torch's own modes."""


class Surroundings:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._follows_numbers = "arguments" in options
        self.namespaces: list[numbers.Namespace] = []
        """The globals of the modules that have turned a size or a tensor into a plain number."""
        self.has_gradients = False
        # Old torch cannot trace `scan`.
        self._may_roll = self._follows_numbers and torch.__version__ >= "2.9"
        self._rolls = False
        self._detours = Detours() if "missing" in options else None
        self._attends = False
        self._demanded: dict[str, Callable[..., Any]] = {}
        self.is_as_in_eager: bool | None = None
        """Whether the model must not learn that it is traced. None until that has been tried."""
        self._sparse: SparseWeights | None = None
        self._undo, self._unpatched = contextlib.ExitStack(), list[str]()

    def _without_its_loop(self, name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The blocks of a filter need float64. Without it, torchaudio's own loop is unrolled."""
        target = self._options.context.target
        is_open = name != "filter_samples" or target.has_type(DOUBLE) or target.runs_missing_types_elsewhere
        return (_WITHOUT_LOOPS[name] if is_open else original)(*args, **kwargs)

    def _patch_imported(self) -> None:
        """A library may be imported in the middle of `forward`."""
        for name in self._unpatched[:]:
            module, function = private.PATCHED[name].split(":")
            if function in getattr(sys.modules.get(module), "__dict__", ()):
                self._undo.enter_context(patched({name: functools.partial(self._without_its_loop, name)}))
                self._unpatched.remove(name)

    def _deny(self, original: Callable[[], bool]) -> bool:
        if not is_model(asker := sys._getframe(2)):
            return original()
        shortcuts.hide_fakes(asker.f_globals, self._undo)
        return False

    @contextlib.contextmanager
    def around(self, model: Any) -> Iterator[None]:
        """For a trace, and for each later run that is compared with it. It goes inside `standing_in`."""
        is_python = isinstance(model, torch.nn.Module) and not isinstance(model, torch.jit.ScriptModule)
        with self._undo:
            for names in self.namespaces:
                self._undo.enter_context(numbers.kept_symbolic(names))
            if is_python and "arguments" in self._options:
                self._undo.enter_context(padding_as_in_inference(model))
            if is_python and "missing" in self._options:
                self._sparse = self._sparse or SparseWeights(model)
                self._undo.enter_context(self._sparse.hidden())
                self._unpatched += _WITHOUT_LOOPS
                self._undo.callback(self._unpatched.clear)
            self._undo.enter_context(patched(self._demanded))
            if self.is_as_in_eager:
                self._undo.enter_context(patched({"is_exporting": self._deny, "is_compiling": self._deny}))
            elif self._detours:
                self._undo.enter_context(patched({"is_exporting": self._detours.answer}))
                self._undo.callback(self._detours.forget_frames)
            self._patch_imported()
            yield

    def rolling_loops(self, model: Any) -> contextlib.AbstractContextManager[None]:
        """For a trace only. It goes inside all else, so that nothing but the Scan is logged."""
        is_on = self._rolls and not self.has_gradients
        return around_forward(model, Rolling().run) if is_on else contextlib.nullcontext()

    def _follow(self, frame: FrameType) -> bool:
        is_new = self._follows_numbers and all(names is not frame.f_globals for names in self.namespaces)
        if is_new := is_new and numbers.can_stand_in(frame.f_code.co_filename):
            self.namespaces.append(frame.f_globals)
            self._undo.enter_context(numbers.kept_symbolic(frame.f_globals))
        return is_new

    def _patch_on_demand(self) -> None:
        """It runs at every traced call, so it does without `walk_stack`, which works out each frame's line."""
        frame: FrameType | None = sys._getframe()
        for _ in range(_MOST_FRAMES):
            if frame is None:
                return
            name = _BY_FUNCTION.get(frame.f_code.co_name)
            if name and private.PATCHED[name].startswith(f"{frame.f_globals.get('__name__')}:"):
                family, patch = _ON_DEMAND[name]
                if family in self._options and name not in self._demanded:
                    self._demanded[name] = patch
                    raise StartAgain
            frame = frame.f_back

    def see_call(self, func: Any) -> None:
        self._patch_imported()
        self._patch_on_demand()
        self._attends |= func is torch.nn.functional.scaled_dot_product_attention
        if not self.has_gradients and "missing" in self._options and takes_a_gradient(func):
            self.has_gradients = True
            raise StartAgain
        if self._detours and not is_query(func) and self._detours.finds_one():
            raise StartAgain
        # Code reads a size before it converts it. To follow from there on spares a new start for each module.
        if self.namespaces and is_query(func):
            callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if is_model(frame))
            if (caller := next(callers, None)) and numbers.NAMES.intersection(caller.f_code.co_names):
                self._follow(caller)

    def see_number(self, frame: FrameType) -> None:
        """The model's code is about to fix a number."""
        if self._may_roll and not self.has_gradients and is_at_a_loop(frame):
            is_new, self._rolls = self._follow(frame) or not self._rolls, True
            if is_new:
                raise StartAgain
        if numbers.may_be_calling_one(frame) and self._follow(frame):
            raise StartAgain

    def see_program(self, model: Any, inputs: Any) -> None:
        """The example has been traced."""
        askers = list(self._detours.askers.values()) if self._detours else []
        if self.is_as_in_eager is None and self._attends and askers and "guards" in self._options:
            self.is_as_in_eager = shortcuts.changes_attention(model, inputs, askers)
            if self.is_as_in_eager:
                raise StartAgain

    def ask_for_less(self) -> bool:
        """Whether another try may go otherwise. Each way of tracing more than torch would is given up in its turn."""
        if self._detours and self._detours.avoided:
            self._detours = None
            return True
        if self._rolls:
            self._rolls = self._may_roll = False
            return True
        had_any, self._follows_numbers, self.namespaces = bool(self.namespaces), False, []
        return had_any
