"""One probe for a whole graph, and as few choices after it as will do."""

import itertools
from collections.abc import Callable

import onnx_ir as ir

from faithful_ops.onnx.editing import Inserter, bodies_of, is_random, is_weight, varying_values
from faithful_ops.onnx.graph import FLOAT
from faithful_ops.onnx.patterns import made_by
from faithful_ops.onnx.probes import PROBE, probe

_MOST_COPIED = 64


def _is_answer(node: ir.Node | None) -> bool:
    return node is not None and node.op_type == "Less" and PROBE in node.metadata_props


def _best_input(model: ir.Model) -> ir.Value | None:
    """One of a fixed shape in float32 takes the fewest nodes."""
    tensors = [x for x in model.graph.inputs if isinstance(x.type, ir.TensorType) and not x.is_initializer()]
    return min(tensors, key=lambda x: (x.dtype != FLOAT, x.shape is None or x.shape.is_dynamic()), default=None)


def new_probe(model: ir.Model, graph: ir.Graph, ask: Callable[[ir.Value], ir.Value] = probe) -> ir.Value | None:
    """The answer, from nodes at the start of this graph. None if the model has no input to start from."""
    if (x := _best_input(model)) is None:
        return None
    # It belongs to no op of the model, so it must not take the metadata of one.
    graph.insert_before(graph[0], start := ir.node("Identity", [None], version=model.opset_imports.get("")))
    with Inserter(start).as_current():
        result = ask(x)
    graph.remove(start)
    return result


def _narrowest_scope(graph: ir.Graph, nodes: set[ir.Node]) -> ir.Graph:
    """The innermost branch outside any Loop that holds all the nodes. The other branches then pay nothing."""
    branches = (body for node in graph if node.op_type == "If" for body in bodies_of(node))
    inner = next((body for body in branches if nodes.issubset(body.all_nodes())), None)
    return graph if inner is None else _narrowest_scope(inner, nodes)


def _take_out_careful_way(choice: ir.Node) -> tuple[list[ir.Node], list[ir.Value]]:
    """The nodes of an If's first branch, or of a Loop's body, and what they give in place of the choice's results."""
    body = choice.attributes["then_branch" if choice.op_type == "If" else "body"].as_graph()
    results, inputs = list(body.outputs)[-len(choice.outputs) :], set(body.inputs)
    nodes = [node for node in body if inputs.isdisjoint(node.inputs)]
    body.outputs.clear()
    body.remove(nodes)
    return nodes, results


def share_probes(model: ir.Model) -> None:
    """Each kernel made its own. Work on constants needs none: its careful way is taken, and folded."""
    answers = [node for node in model.graph.all_nodes() if _is_answer(node)]
    varying = varying_values(model.graph) if answers else set()
    for answer in (node.outputs[0] for node in answers if node.outputs[0] not in varying):
        for choice in filter(bodies_of, answer.consumers()):
            nodes, results = _take_out_careful_way(choice)
            choice.prepend(nodes)
            Inserter(choice).replace(*results)
    own = {node for node in answers if node.outputs[0].uses()}
    if own and (shared := new_probe(model, _narrowest_scope(model.graph, own))) is not None:
        for node in own:
            node.outputs[0].replace_all_uses_with(shared)


def _is_second_try(node: ir.Node) -> bool:
    """Whether it is a Loop that computes its inputs again, with care, if a probe says so."""
    return node.op_type == "Loop" and _is_answer(made_by(node.inputs[1], "Less", past=()))


def _between(first: ir.Node, second: ir.Node) -> list[ir.Node] | None:
    """The nodes that lead from one second try into the body of the next, if nothing else reads the first's results."""
    inside, between, reached = set(bodies_of(second)[0]), list[ir.Node](), set(first.outputs)
    for node in first.graph or ():
        if node is second:
            break
        if not reached.isdisjoint(node.inputs):
            if bodies_of(node) or is_random(node) or any(map(is_weight, node.inputs)):
                return None
            between.append(node)
            reached.update(node.outputs)
    readers = {user for x in reached for user in x.consumers()}
    if any(x.is_graph_output() for x in reached) or not readers <= {second, *inside, *between}:
        return None
    needed = set(inside)
    for node in reversed(between):
        needed |= {node} if not needed.isdisjoint(node.successors()) else set()
    between = [node for node in between if node in needed]
    return between if len(between) <= _MOST_COPIED else None


def _merge(first: ir.Node, between: list[ir.Node], second: ir.Node) -> None:
    body = bodies_of(second)[0]
    own, (nodes, results) = list(body), _take_out_careful_way(first)
    again: dict[ir.Value | None, ir.Value] = dict(zip(first.outputs, results, strict=True))
    own[0].prepend(nodes)
    for node in between:
        inputs = [again.get(x, x) for x in node.inputs]
        copy = ir.node(node.op_type, inputs, node.attributes, domain=node.domain, num_outputs=len(node.outputs))
        copy.version = node.version
        copy.metadata_props.update(node.metadata_props)
        own[0].prepend(copy)
        again.update(zip(node.outputs, copy.outputs, strict=True))
    for node in own:
        for index, x in enumerate(node.inputs):
            node.replace_input_with(index, again.get(x, x))
    for result, plain in zip(first.outputs, first.inputs[2:], strict=True):
        assert plain is not None
        plain.type, plain.shape = result.type, result.shape
        result.replace_all_uses_with(plain)


def merge_second_tries(model: ir.Model) -> None:
    """Before: redo(g(redo(f(x)))). After: one second try, which does f with care and then g."""
    for graph in model.graphs():
        tries = [node for node in graph if _is_second_try(node)]
        for first, second in itertools.pairwise(tries):
            if first.inputs[1] is second.inputs[1] and (between := _between(first, second)) is not None:
                _merge(first, between, second)


def compare_in_second_tries(model: ir.Model) -> None:
    """A converter to float16 puts casts around a Max or a Min, and puts them in the main graph wherever the node is."""
    for body in [bodies_of(node)[0] for node in model.graph.all_nodes() if _is_second_try(node)]:
        for node in [node for node in body if node.op_type in ("Max", "Min") and len(node.inputs) == 2]:
            (a, b), add = node.inputs, Inserter(node)
            if a is not None and a.dtype == FLOAT:
                wins = add("Greater" if node.op_type == "Max" else "Less", a, b)
                add.replace(add("Where", add("Or", wins, add("IsNaN", a)), a, b))
