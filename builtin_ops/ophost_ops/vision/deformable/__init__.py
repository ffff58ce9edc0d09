"""Convolution whose taps move by learned offsets."""

from ophost import import_submodules

import_submodules(__name__)
