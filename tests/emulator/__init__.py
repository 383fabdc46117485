"""Runs the real kernels on CPU tensors: CUDA as fibres (ptx.cuh), and Triton in its interpreter."""
