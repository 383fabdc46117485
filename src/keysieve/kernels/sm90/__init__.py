"""CUDA C++ kernels for Hopper."""
