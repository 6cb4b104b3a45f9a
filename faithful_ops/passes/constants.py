"""Storing a large constant once, however many kernels made it."""

import hashlib

import onnx_ir as ir

# onnxscript's optimiser merges constants up to this size itself.
SMALL = 1024


def share_constants(model: ir.Model) -> None:
    """Merge equal Constant nodes into one initializer, which can also go to external data."""
    graph = model.graph
    shared: dict[tuple[object, ...], ir.Value] = {}
    for node in list(graph):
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
        graph.remove(node, safe=True)
