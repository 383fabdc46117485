"""Dense models with grouped-query attention, such as Llama and Qwen3, that are given indexers."""
