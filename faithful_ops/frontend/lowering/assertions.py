"""Which of a program's assertions reach the file. The exporter would remove them all."""

import operator
import re

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from faithful_ops.frontend.guards.assumptions import is_on_data, own_formula
from faithful_ops.frontend.lowering.sizes import SYMBOLIC
from faithful_ops.frontend.nodes import source_line, tensors_in
from faithful_ops.onnx.guards import Reason, needs

aten = torch.ops.aten

ASSERTIONS = (aten._assert_async.default, aten._assert_async.msg, aten._assert_scalar.default)


def _depends_on_data(node: Node) -> bool:
    """Of a number. Its formula may be a constant by now, since torch takes an assertion for true."""
    if node.target is aten.sym_size.int:
        (tensor,), size = node.all_input_nodes, node.meta["val"]
        is_free = not isinstance(size, SYMBOLIC) or is_on_data(own_formula(size))
        return tensor.op != "placeholder" and (is_free or bool(tensor.meta.get("unbacked_bindings")))
    return any(tensors_in(x) or _depends_on_data(x) for x in node.all_input_nodes)


def _is_given(truth: Node) -> bool:
    """torch asserts that a size is not negative, and that `nonzero` finds no more items than there are."""
    size, bound = (*truth.args, None)[:2]
    if not (isinstance(size, Node) and size.target is aten.sym_size.int and isinstance(bound, int)):
        return False
    maker = size.all_input_nodes[0]
    maker = maker.all_input_nodes[0] if maker.target is operator.getitem else maker
    counts = [x.numel() for x in tensors_in(maker.args)] if maker.target is not aten.repeat_interleave.Tensor else []
    is_most = bound >= 2**62 or any(isinstance(count, int) and count <= bound for count in counts[-1:])
    return (truth.target is operator.ge and bound <= 0) or (truth.target is operator.le and is_most)


def kept_assertions(program: ExportedProgram, on_sizes_too: bool) -> list[Node]:
    """Those on the inputs' sizes alone are better made guards, if we saw the trace."""

    def is_kept(node: Node) -> bool:
        if node.target is not aten._assert_scalar.default:
            return True
        truth = node.args[0]
        return isinstance(truth, Node) and not _is_given(truth) and (on_sizes_too or _depends_on_data(truth))

    return [node for node in program.graph.nodes if node.target in ASSERTIONS and is_kept(node)]


def rule_of(node: Node) -> str:
    message = str((*node.args, "")[1])
    if found := re.fullmatch("Runtime assertion failed for expression (.*) on node .*", message):
        symbols = ", ".join(sorted(set(re.findall(r"\b(?:u|zuf)\d+", found[1]))))
        explained = f"{found[1]}, where data decides {symbols}" if symbols else found[1]
        return needs(explained, Reason(source_line(node)))
    return needs("an assertion to hold", Reason(source_line(node), message))
