"""The private names of onnxscript that the package uses, and how any private name is found.

Write `private.SlicesSplit` at the point of use. A name is looked up only then, so one that has moved in a new
release gives a clear error about versions, and cannot break `import faithful_ops`.
"""

import contextlib
import functools
import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any


@dataclass(frozen=True)
class Names:
    package: str
    tested: str
    places: Mapping[str, str]
    """Our name for each, and where it lives as "module:attribute". Of several places, the first that exists counts."""

    def moved(self, name: str) -> RuntimeError:
        """The error for a name that is gone, or whose signature has changed."""
        place, package = self.places[name].split()[0].replace(":", "."), self.package
        return RuntimeError(
            f"faithful_ops cannot hook into {package} {version(package)}: {place} has moved or changed. "
            f"The tested versions of {package} are {self.tested}. Install one of those, or upgrade faithful_ops."
        )

    def locate(self, name: str) -> tuple[Any, str]:
        """The module or class that holds `name`, and its attribute there."""
        for place in self.places[name].split():
            module, _, path = place.partition(":")
            *owners, attribute = path.split(".")
            with contextlib.suppress(ImportError, AttributeError):
                owner = functools.reduce(getattr, owners, importlib.import_module(module))
                getattr(owner, attribute)
                return owner, attribute
        raise self.moved(name)

    def find(self, name: str) -> Any:
        if name not in self.places:
            raise AttributeError(name)
        return getattr(*self.locate(name))


_FOLDING, _RULES = "onnxscript.optimizer._constant_folding", "onnxscript.rewriter.rules.common"
_PLACES = {
    # The public optimiser cannot be told to leave a fold out, so ours is put together from its parts.
    "FoldConstantsPass": f"{_FOLDING}:FoldConstantsPass",
    "fold_input_limit": f"{_FOLDING}:DEFAULT_CONSTANT_FOLD_INPUT_SIZE_LIMIT",
    "fold_output_limit": f"{_FOLDING}:DEFAULT_CONSTANT_FOLD_OUTPUT_SIZE_LIMIT",
    # Rules that we use with one condition more.
    "ReshapeReshape": f"{_RULES}._basic_rules:ReshapeReshape",
    "SlicesSplit": f"{_RULES}._basic_rules:SlicesSplit",
    "MaterializeReshapeShape": f"{_RULES}._materialize_reshape_shape:MaterializeReshapeShape",
    "ScatterAllStatic": f"{_RULES}._redundant_scatter_nd:ScatterAllStatic",
}
NAMES = Names("onnxscript", "0.7.2", _PLACES)


def __getattr__(name: str) -> Any:
    return NAMES.find(name)


def pattern_of(rule: Any) -> Any:
    """What a rewrite rule looks for, so that it is tried only at nodes of that op."""
    return rule._target_pattern
