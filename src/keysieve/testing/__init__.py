"""Problem generators and comparisons, shared by the tests, the benchmarks and the command."""
