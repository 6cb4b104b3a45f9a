"""The user's choice of families, reference and target."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from faithful_ops.onnx.context import Context
from faithful_ops.registry import FAMILIES
from faithful_ops.targets import DEFAULT, TARGETS

REFERENCES = ("opmath", "cpu")

Families: TypeAlias = str | Iterable[str] | None


def _family_names(argument: str, names: str | Iterable[str]) -> list[str]:
    listed = [names] if isinstance(names, str) else list(names)
    for name in listed:
        if name not in FAMILIES:
            raise ValueError(f"{argument} names an unknown family, {name!r}. The families are: {', '.join(FAMILIES)}.")
    return listed


@dataclass(frozen=True)
class Options:
    families: tuple[str, ...]
    reference: str
    target: str = DEFAULT.name

    @classmethod
    def parse(cls, only: Families, skip: Families, reference: str, target: str = DEFAULT.name) -> "Options":
        if target not in TARGETS:
            raise ValueError(f"Unknown target {target!r}. The targets are: {', '.join(TARGETS)}.")
        if reference not in REFERENCES:
            raise ValueError(f"Unknown reference {reference!r}. The references are: {', '.join(REFERENCES)}.")
        wanted = FAMILIES if only is None else _family_names("only", only)
        unwanted = () if skip is None else _family_names("skip", skip)
        return cls(tuple(name for name in FAMILIES if name in wanted and name not in unwanted), reference, target)

    @property
    def context(self) -> Context:
        """What kernels, decompositions and passes get to know of these options."""
        return Context(target=TARGETS[self.target], reference=self.reference)

    def __contains__(self, family: str) -> bool:
        return family in self.families
