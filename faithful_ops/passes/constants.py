"""Storing a large constant once, however many kernels made it."""

import hashlib

import onnx_ir as ir

from faithful_ops import private

# onnxscript's optimiser merges constants up to this size itself.
SMALL = 1024


def share_constants(model: ir.Model) -> None:
    """Merge equal Constant nodes, in subgraphs too, into one initializer, which can also go to external data."""
    graph = model.graph
    shared: dict[tuple[object, ...], ir.Value] = {}
    for node in list(ir.traversal.RecursiveGraphIterator(graph)):
        tensor = ir.convenience.get_const_tensor(node.outputs[0]) if node.op_type == "Constant" else None
        if tensor is None or tensor.size <= SMALL or node.outputs[0].is_graph_output():
            continue
        digest = hashlib.sha256(tensor.tobytes()).hexdigest()
        key = tensor.dtype, tuple(tensor.shape), digest
        if key not in shared:
            name = f"constant_{digest[:12]}_{'x'.join(map(str, tensor.shape))}"
            tensor.name = name
            shared[key] = graph.initializers.get(name) or ir.val(
                name, tensor.dtype, tensor.shape.numpy(), const_value=tensor
            )
            graph.register_initializer(shared[key])
        node.outputs[0].replace_all_uses_with(shared[key])
        assert node.graph is not None
        node.graph.remove(node, safe=True)


def share_folded_constants(model: ir.Model) -> None:
    """The optimiser folds each call's ops on a shared constant anew. Merge the equal results, but no weights."""
    shared: dict[tuple[object, ...], ir.Value] = {}
    for name, value in list(model.graph.initializers.items()):
        tensor, is_weight = value.const_value, "pkg.torch.onnx.original_node_name" in value.metadata_props
        if tensor is None or is_weight or value.is_graph_input() or value.is_graph_output():
            continue
        if SMALL < tensor.size <= private.fold_input_limit:
            first = shared.setdefault((tensor.dtype, tuple(tensor.shape), tensor.tobytes()), value)
            if first is not value:
                value.replace_all_uses_with(first)
                del model.graph.initializers[name]
