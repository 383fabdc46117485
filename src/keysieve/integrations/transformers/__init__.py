"""Runs transformers' DeepSeek-V3.2, GLM-5, DeepSeek-V4 and MiniMax-M3 on keysieve."""

from keysieve.integrations.transformers.versions import NEEDS

try:
    from keysieve.integrations.transformers.patch import disable, enable, record
except ImportError as error:
    raise ImportError(f"{NEEDS}: {error}") from error

__all__ = ["disable", "enable", "record"]
