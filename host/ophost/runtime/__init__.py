"""Contexts and devices, memory, the thread pool, and the loading of numba and C kernels."""
