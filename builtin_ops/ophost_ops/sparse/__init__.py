"""Operators whose gradients touch few rows."""

from ophost import import_submodules

import_submodules(__name__)
