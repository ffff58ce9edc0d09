"""Convolution of float32 images with their channels last, on the pool's matrix micro-kernel."""
