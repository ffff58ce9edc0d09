"""Boxes, anchors, and the sampling of regions."""

from ophost import import_submodules

import_submodules(__name__)
