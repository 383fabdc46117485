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
    from keysieve.integrations.transformers.columns import pack_selections, pad_selections, split_selections
except ImportError as error:
    raise ImportError(f"{NEEDS}: {error}") from error

__all__ = [
    "add_indexers",
    "disable",
    "enable",
    "indexer_losses",
    "load_indexers",
    "pack_selections",
    "pad_selections",
    "record",
    "replay",
    "save_indexers",
    "split_selections",
]
