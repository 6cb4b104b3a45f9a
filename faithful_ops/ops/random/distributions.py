"""`torch.distributions` checks its parameters and samples by reading their values, which a trace cannot do."""

from torch import Tensor

from faithful_ops.registry import traced_as


@traced_as("is_all_true", family="missing")
def _taken_as_valid(valid: Tensor) -> bool:
    """The file is the one that `validate_args=False` gives. Some distributions do not pass that option on."""
    return True
