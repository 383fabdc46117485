"""Gradients in plain PyTorch, for what no kernel takes and for the CPU."""
