"""A prompt's block attention, which reads a block once for all the rows that chose it."""
