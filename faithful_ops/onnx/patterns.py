"""Reading the nodes before and after a value.

By default it is done as a runtime's optimiser does. That drops some casts, and its fusions look past others. It also
moves Transposes down the graph, until they cancel.
"""

from collections.abc import Collection, Iterator

import onnx_ir as ir

_CASTS = ("Cast", "Identity")
_PASSING = (*_CASTS, "Transpose")
# No Transpose is moved past one of these.
_BARRIERS = frozenset({"Conv", "ConvTranspose", "Gather", "Gemm", "MatMul", "Reshape", "Shape"})


def rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def sources(value: ir.Value | None, op_types: Collection[str] = _CASTS) -> list[ir.Value]:
    """The value, then the first input of the node that gives it, and so on while that node is of one of these types."""
    found = []
    while value is not None:
        found.append(value)
        node = value.producer()
        value = node.inputs[0] if node is not None and node.op_type in op_types else None
    return found


def uncast(value: ir.Value | None, past: Collection[str] = _CASTS) -> ir.Value | None:
    """The last of the `sources`."""
    return None if value is None else sources(value, past)[-1]


def made_by(value: ir.Value | None, *op_types: str, past: Collection[str] = _PASSING) -> ir.Node | None:
    """The node that gives `value`, but for casts and Transposes, if it is of one of these types."""
    node = None if value is None else sources(value, past)[-1].producer()
    return node if node is not None and node.op_type in op_types and not node.domain else None


def operand_of(value: ir.Value | None, *op_types: str) -> ir.Value | None:
    """The first input of the very node that gives `value`, if that is of one of these types."""
    return node.inputs[0] if (node := made_by(value, *op_types, past=())) else None


def readers_of(value: ir.Value, past: tuple[str, ...] = _PASSING) -> list[ir.Node]:
    """The nodes that read a value, or a cast or a Transpose of it."""
    passing = [node for node in value.consumers() if node.op_type in past]
    return [*value.consumers(), *(reader for node in passing for reader in readers_of(node.outputs[0], past))]


def transposes_before(value: ir.Value | None) -> Iterator[tuple[int, ...]]:
    """The permutation of each Transpose that could be moved down as far as `value`."""
    todo, seen = [value], set()
    while todo:
        node = None if (value := todo.pop()) is None else value.producer()
        if node is None or node in seen or node.op_type in _BARRIERS:
            continue
        seen.add(node)
        if node.op_type == "Transpose":
            yield tuple(node.attributes.get_ints("perm", ()))
        else:
            todo.extend(node.inputs)
