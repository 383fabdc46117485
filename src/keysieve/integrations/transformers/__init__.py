"""Runs transformers' sparse-attention models on keysieve, and gives dense ones indexers."""

from keysieve.integrations.transformers.versions import NEEDS

try:
    from keysieve.integrations.transformers.api import (
        add_indexers,
        disable,
        enable,
        indexer_losses,
        load_indexers,
        record,
        replay,
        save_indexers,
    )
except ImportError as error:
    raise ImportError(f"{NEEDS}: {error}") from error

__all__ = ["add_indexers", "disable", "enable", "indexer_losses", "load_indexers", "record", "replay", "save_indexers"]
