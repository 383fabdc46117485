"""Times keysieve beside the floor and the peers; docs/benchmarks.md gives the method."""
