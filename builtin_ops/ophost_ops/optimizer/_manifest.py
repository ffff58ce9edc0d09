# Generated from the package's modules. While it is stale they are all imported, which is slower.
# fmt: off
# ruff: noqa
CHECKSUM = 2872827271
OPERATORS = [
    ["_sparse_adagrad_update", ".updates", ["adagrad_update"], 0],
    ["adam_update", ".updates", [], 0],
    ["nag_mom_update", ".updates", [], 0],
    ["rmsprop_update", ".updates", [], 0],
    ["sgd_mom_update", ".updates", [], 0],
    ["sgd_update", ".updates", [], 0],
]
