"""The passes that rewrite convolutional networks for inference, and the operators that they use."""

from ophost import import_submodules

import_submodules(__name__)
