"""Boxes, anchors, and the sampling of regions."""

from ophost import Manifest

ophost_operators = Manifest(__name__).operators
