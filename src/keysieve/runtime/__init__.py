"""Resolving, compiling and launching kernels, and facts about the device they run on."""
