import onnx_ir as ir, onnxscript.optimizer
def optimize(model: ir.Model) -> None:
    onnxscript.optimizer.optimize_ir(model)
