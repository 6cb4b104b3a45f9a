"""`initial_state`: what to feed a file's state inputs on its first run."""

import numpy as np

from faithful_ops.diagnose import files
from faithful_ops.onnx.state import state_in


def initial_state(model: files.Exported) -> dict[str, np.ndarray]:
    """The first value of each state input by its name, in the order of the inputs. It is empty if there is no state.

    The state inputs follow the model's own. Their values for the next run are the last outputs, in the same order.

    Args:
        model: A path, a ModelProto or an ONNXProgram.
    """
    return {state.input: state.first for state in state_in(files.loaded(model).metadata_props)}
