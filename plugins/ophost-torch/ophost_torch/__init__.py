"""ophost's operators and MXNet checkpoints, on PyTorch tensors."""

from ophost_torch import ops
from ophost_torch.calls import opcheck
from ophost_torch.modules import Network, Operator

__all__ = ["Network", "Operator", "opcheck", "ops"]
