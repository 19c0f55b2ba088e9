"""Numba kernels. `reference` states what they compute in plain PyTorch."""
