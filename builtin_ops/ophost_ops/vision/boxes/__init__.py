"""Boxes and anchors: overlap, suppression, matching, and the heads of SSD and Faster R-CNN."""

from ophost import import_submodules

import_submodules(__name__)
