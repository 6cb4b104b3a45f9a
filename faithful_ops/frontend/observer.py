"""The points at which `check` and `verify` look into an export."""

from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from faithful_ops.frontend.translation import Translator


class Observer:
    """This one does nothing."""

    def attempted(self, result: Any) -> None:
        """One of the exporter's ways of tracing has given a program or an exception."""

    def captured(self, program: ExportedProgram, translator: Translator) -> None:
        """Lowering is about to start."""

    def decomposed(self, program: ExportedProgram) -> None:
        """Type promotion comes next, and edits the program."""

    def untranslated(self, node: Node, error: Exception, arguments: Any) -> Any:
        """Gives values that stand for the node's results, or raises."""
        raise error
