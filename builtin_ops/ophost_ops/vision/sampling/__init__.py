"""Operators that resample a feature map: by regions, to another size, or along a grid."""

from ophost import import_submodules

import_submodules(__name__)
