"""One export for several targets, where that gives the same files.

Up to the final passes, an export knows its target only by the questions that it asks of it. So the graph at that
point serves any target that gives the same answers, and only the final passes need to run again.
"""

import contextlib
import dataclasses
import operator
from unittest import mock

import onnx_ir as ir

from faithful_ops import finishing
from faithful_ops.onnx.target import Target
from faithful_ops.passes import Stage, run_passes
from faithful_ops.targets import TARGETS


class _Questioned:
    """Stands for a target, and notes each question as a function of a target."""

    # With these, `dataclasses.replace` makes a real target of it, having asked for every field.
    __dataclass_fields__, __class__ = Target.__dataclass_fields__, Target

    def __init__(self, target):
        self.target, self.questions = target, []

    def _ask(self, question):
        self.questions.append(question)
        return question(self.target)

    def __contains__(self, fault):
        return self._ask(lambda target: fault in target.faults)

    def __getattr__(self, name):
        if name == "faults":
            return self
        if callable(getattr(self.target, name)):
            return lambda *args: self._ask(operator.methodcaller(name, *args))
        return self._ask(operator.attrgetter(name))


class _Draft:
    def __init__(self, model, families, facts, asked):
        self._proto, self._meta, self._families, self._facts = ir.to_proto(model), dict(model.meta), families, facts
        self._asked = asked

    def suits(self, target):
        return all(question(target) == question(self._asked.target) for question in self._asked.questions)

    def finish(self, target):
        model = ir.from_proto(self._proto)
        model.meta.update(self._meta)
        model.metadata_props["faithful_ops.target"] = target.name
        run_passes(model, Stage.FINAL, self._families, dataclasses.replace(self._facts, target=target))
        return ir.to_proto(model)


_DRAFTS = {}
"""Those of the last row that was exported."""


@contextlib.contextmanager
def keeping_draft(case, target="cpu"):
    """Keep the draft of the one export in the block, which is of this row for this target."""
    asked, found = _Questioned(TARGETS[target]), []

    def note(model, stage, families, facts):
        if stage is not Stage.FINAL or facts.target is not asked:
            return run_passes(model, stage, families, facts)
        draft = _Draft(model, families, facts, asked)
        run_passes(model, stage, families, dataclasses.replace(facts, target=asked.target))
        found.append((draft, model, list(model.graph)))

    with mock.patch.dict(TARGETS, {target: asked}), mock.patch.object(finishing, "run_passes", note):
        yield
    if case not in _DRAFTS:
        _DRAFTS.clear()
    # Guards on sizes are written after the final passes, so a draft lacks them.
    _DRAFTS.setdefault(case, []).extend(draft for draft, model, nodes in found if list(model.graph) == nodes)


def from_draft(case, target):
    """The row's file for this target, or None if that takes an export."""
    draft = next((draft for draft in _DRAFTS.get(case, ()) if draft.suits(TARGETS[target])), None)
    return draft and draft.finish(TARGETS[target])
