"""The ops in a traced graph that give no result, and only raise an error."""

import torch

CHECKS = (torch.ops.aten._assert_tensor_metadata.default, torch.ops.aten._linalg_check_errors.default)


def drop_singularity_checks(program: torch.export.ExportedProgram) -> None:
    """A file cannot raise. Newer torch chains these checks by a token, which is the first input and output."""
    graph, signature = program.graph, program.graph_signature
    effects = graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects)
    if not effects or any(node.args[1] not in CHECKS for node in effects):
        return
    token, output = effects[0].args[0], graph.output_node()
    output.args = (output.args[0][1:],)
    for node in reversed(effects):
        for unused in (*node.users, node):
            graph.erase_node(unused)
    graph.erase_node(token)
    del signature.input_specs[0], signature.output_specs[0]
