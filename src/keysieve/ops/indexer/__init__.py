"""The token indexer of DeepSeek-V3.2, DeepSeek-V4 and GLM-5."""
