"""Times keysieve beside the floor and the peers; docs/performance.md gives the method."""
