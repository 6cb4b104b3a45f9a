"""Element types for the values that lack them. Unlike ONNX's own inference, this needs no finished model."""

import functools

import onnx
import onnx_ir as ir

from faithful_ops.onnx.editing import all_nodes, is_template

TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype")


@functools.cache
def _formal_types(op_type: str) -> tuple[list[str], list[str], dict[str, ir.DataType]]:
    """The type parameters of an op's inputs and outputs, and those that can be one type only."""
    schema = onnx.defs.get_schema(op_type)
    allowed = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
    inputs, outputs = ([formal.type_str for formal in formals] for formals in (schema.inputs, schema.outputs))
    only = {name: types[0] for name in outputs if len(types := allowed.get(name, [name])) == 1}
    return inputs, outputs, {name: ir.DataType[text[7:-1].upper()] for name, text in only.items() if text[:3] == "ten"}


def _result_type(node: ir.Node, index: int) -> ir.DataType | None:
    attributes = node.attributes
    if node.op_type in ("Constant", "ConstantOfShape"):
        name = next(iter(attributes), "value_float")
        return attributes[name].value.dtype if name == "value" else ir.DataType["FLOAT" if "float" in name else "INT64"]
    if node.op_type == "If":
        return attributes["then_branch"].value.outputs[index].dtype
    if node.op_type in ("Loop", "Scan"):
        return attributes["body"].value.outputs[index + (node.op_type == "Loop")].dtype
    if named := next((attributes[name].value for name in TYPE_ATTRIBUTES if name in attributes), None):
        return ir.DataType(named)
    inputs, outputs, fixed = _formal_types(node.op_type)
    formal = outputs[min(index, len(outputs) - 1)]
    alike = (x for i, x in enumerate(node.inputs) if x is not None and inputs[min(i, len(inputs) - 1)] == formal)
    return fixed.get(formal) or next((x.dtype for x in alike if x.dtype), None)


def give_types(node: ir.Node) -> None:
    if node.domain != "" or "Sequence" in node.op_type or is_template(node):
        return
    for index, value in enumerate(node.outputs):
        if value.type is None and (dtype := _result_type(node, index)):
            value.dtype = dtype


def infer_types(model: ir.Model) -> None:
    """Only the optimiser types the values inside a translation, and it may not have run."""
    for node in all_nodes(model):
        give_types(node)
