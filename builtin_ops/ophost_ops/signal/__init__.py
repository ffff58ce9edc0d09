"""Transforms and sketches."""

from ophost import Manifest

ophost_operators = Manifest(__name__).operators
