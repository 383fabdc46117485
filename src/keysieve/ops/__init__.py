"""What the operations mean: for each a signature, checks, a reference and an ordered list of back ends."""
