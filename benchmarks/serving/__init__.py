"""A running vLLM, stock against the plugin."""
