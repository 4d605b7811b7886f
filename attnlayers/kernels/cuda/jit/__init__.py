"""Compiles, keeps, loads and launches CUDA kernels. It knows none of them."""
