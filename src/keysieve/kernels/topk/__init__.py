"""The top-k kernel, which serves every GPU. On Hopper its plans add clusters and PDL."""
