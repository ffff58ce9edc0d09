"""Elementwise arithmetic, reductions, shapes, indexing and products."""

from ophost import import_submodules

import_submodules(__name__)
