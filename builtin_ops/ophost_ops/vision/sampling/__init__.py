"""Operators that resample a feature map: by regions, to another size, or along a grid."""
