"""The nodes that a CUDA session leaves on the CPU, or why it did not load.

As a script, it reads a file's path from each line of its input, and answers each with a line of JSON.
"""

import json
import sys

import onnxruntime as ort


def nodes_on_cpu(model: str | bytes) -> list[tuple[str, str]] | str:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    # Without the optimisers, nodes keep the names that they have in the file.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    try:
        session = ort.InferenceSession(model, options, ["CUDAExecutionProvider"], enable_fallback=False)
    except Exception as error:
        return str(error)
    if "CUDAExecutionProvider" not in session.get_providers():
        sys.exit("The CUDA provider did not start.")
    parts = (part for part in session.get_provider_graph_assignment_info() if part.ep_name == "CPUExecutionProvider")
    return [(node.name, node.op_type) for part in parts for node in part.get_nodes()]


if __name__ == "__main__":
    ort.set_default_logger_severity(3)
    for line in sys.stdin:
        print(json.dumps(nodes_on_cpu(line.rstrip("\n"))), flush=True)
