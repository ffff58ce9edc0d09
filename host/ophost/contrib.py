"""`contrib.nd` and `contrib.ndarray` are other spellings of `nd.contrib`."""

from ophost.nd import contrib as nd

ndarray = nd

__all__ = ["nd", "ndarray"]
