"""MXNet's first autograd interface, in which recording and training are one mode."""

from ophost.autograd import backward, mark_variables, set_recording, set_training
from ophost.autograd import pause as test_section
from ophost.autograd import record as train_section

__all__ = [
    "backward",
    "compute_gradient",
    "mark_variables",
    "set_is_training",
    "test_section",
    "train_section",
]

compute_gradient = backward


def set_is_training(is_train: bool) -> bool:
    """Turn both modes on or off. Returns whether both were on."""
    return set_training(is_train) & set_recording(is_train)
