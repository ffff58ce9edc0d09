"""The seed of the stream from which operators draw."""

from ophost.runtime.streams import seed

__all__ = ["seed"]
