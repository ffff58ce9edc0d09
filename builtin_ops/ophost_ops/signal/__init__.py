"""Transforms and sketches."""

from ophost import import_submodules

import_submodules(__name__)
