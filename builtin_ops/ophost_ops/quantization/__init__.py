"""8-bit arithmetic."""

from ophost import import_submodules

import_submodules(__name__)
