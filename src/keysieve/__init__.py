"""Exact, reproducible GPU kernels for learned sparse attention: score, select, attend, reduce."""

from keysieve.attention.merge import merge_states
from keysieve.attention.paged.api import block_attention, paged_attention
from keysieve.attention.sparse.api import sparse_attention
from keysieve.batch import Batch
from keysieve.caches.index import IndexCache
from keysieve.caches.kv import KVCache
from keysieve.caches.latent import LatentCache
from keysieve.indexer.blocks.api import block_scores, select_blocks
from keysieve.indexer.tokens.api import index_scores, select_tokens
from keysieve.indexer.tokens.queries import quantize_index_queries
from keysieve.results import AttentionState, Selection
from keysieve.selection.api import topk
from keysieve.selection.hints import HintBuffer

__version__ = "0.1.0"

__all__ = [
    "AttentionState",
    "Batch",
    "HintBuffer",
    "IndexCache",
    "KVCache",
    "LatentCache",
    "Selection",
    "block_attention",
    "block_scores",
    "index_scores",
    "merge_states",
    "paged_attention",
    "quantize_index_queries",
    "select_blocks",
    "select_tokens",
    "sparse_attention",
    "topk",
]
