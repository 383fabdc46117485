"""The target of the indexer's loss, for latents on Hopper."""
