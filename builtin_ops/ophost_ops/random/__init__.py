"""Random samplers."""

from ophost import import_submodules

import_submodules(__name__)
