"""The token scores of unpaged FP8 keys, of which each row sees its own span. DeepGEMM's adapters call it."""
