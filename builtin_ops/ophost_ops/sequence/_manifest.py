# Generated from the package's modules. While it is stale they are all imported, which is slower.
# fmt: off
# ruff: noqa
CHECKSUM = 3688210454
OPERATORS = [
    ["CTCLoss", ".ctc", ["ctc_loss", "_contrib_CTCLoss", "_contrib_ctc_loss"], 0],
    ["_contrib_div_sqrt_dim", ".div_sqrt_dim", [], 0],
    ["SequenceLast", ".padded", [], 0],
    ["SequenceMask", ".padded", [], 0],
    ["SequenceReverse", ".padded", [], 0],
    ["RNN", ".rnn", [], 0],
]
