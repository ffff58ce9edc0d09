"""Check an operator against the whole contract, as the built-in ones are checked."""

from ophost.contract.sample import Sample
from ophost.testing.check import all_samples, check_op
from ophost.testing.making import make_sample
from ophost.testing.on_device import check_on_device
from ophost.testing.sealed import SealedDevice
from ophost.testing.selection import operators_of
from ophost.testing.subject import BroadcastWarning, CheckError

__all__ = [
    "BroadcastWarning",
    "CheckError",
    "Sample",
    "SealedDevice",
    "all_samples",
    "check_on_device",
    "check_op",
    "make_sample",
    "operators_of",
]
