"""Runs transformers' sparse-attention models on keysieve."""

from keysieve.integrations.transformers.versions import NEEDS

try:
    from keysieve.integrations.transformers.patch import disable, enable, record
except ImportError as error:
    raise ImportError(f"{NEEDS}: {error}") from error

__all__ = ["disable", "enable", "record"]
