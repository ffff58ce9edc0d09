# Generated from the package's modules. While it is stale they are all imported, which is slower.
# fmt: off
# ruff: noqa
CHECKSUM = 2858703760
OPERATORS = [
    ["_contrib_count_sketch", ".count_sketch", [], 0],
    ["_contrib_fft", ".fft", [], 0],
    ["_contrib_ifft", ".fft", [], 0],
]
