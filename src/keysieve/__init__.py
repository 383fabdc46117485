"""Exact, reproducible GPU kernels for learned sparse attention: score, select, attend, reduce."""

from keysieve.batch.host import Batch
from keysieve.caches.index import IndexCache
from keysieve.caches.kv import KVCache
from keysieve.caches.latent import LatentCache
from keysieve.errors import Unsupported
from keysieve.ops.attention.api import block_attention, paged_attention, sparse_attention
from keysieve.ops.blocks.block_scores import block_scores
from keysieve.ops.blocks.select_blocks import select_blocks
from keysieve.ops.indexer.index_scores import index_scores
from keysieve.ops.indexer.select_tokens import select_tokens
from keysieve.ops.indexer_loss.api import indexer_loss
from keysieve.ops.merge.api import merge_states
from keysieve.ops.queries.prepare import prepare_queries
from keysieve.ops.queries.quantize import quantize_index_queries
from keysieve.ops.topk.api import topk
from keysieve.ops.topk.hints import HintBuffer
from keysieve.results import AttentionState, Selection
from keysieve.runtime.device import leave_sms_free
from keysieve.runtime.explain import Explanation, explain
from keysieve.runtime.warm_up import warm_up

__version__ = "0.2.0"

__all__ = [
    "AttentionState",
    "Batch",
    "Explanation",
    "HintBuffer",
    "IndexCache",
    "KVCache",
    "LatentCache",
    "Selection",
    "Unsupported",
    "block_attention",
    "block_scores",
    "explain",
    "index_scores",
    "indexer_loss",
    "leave_sms_free",
    "merge_states",
    "paged_attention",
    "prepare_queries",
    "quantize_index_queries",
    "select_blocks",
    "select_tokens",
    "sparse_attention",
    "topk",
    "warm_up",
]
