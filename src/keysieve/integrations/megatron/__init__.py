"""A back end for Megatron-Core's DeepSeek sparse attention."""

from keysieve.integrations.megatron.register import enable

__all__ = ["enable"]
