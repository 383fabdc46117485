"""The definition of each operation, in plain PyTorch and fp64, gathered from the operations' folders.

CPU tensors run these functions, and the kernels are tested against them. They take checked arguments,
work on any device, and go a row at a time, which bounds their memory and keeps rows independent.
The gradients of attention, merging and the loss are defined as what autograd makes of these.
"""

from keysieve.batch.reference import rows_of, slots_of
from keysieve.ops.attention.reference import attend, attend_blocks, attend_window, sparse_attention
from keysieve.ops.blocks.reference import block_scores, nominate, select_blocks
from keysieve.ops.indexer.reference import index_scores, select_among
from keysieve.ops.indexer_loss.reference import indexer_loss
from keysieve.ops.merge.reference import merge_states
from keysieve.ops.topk.reference import topk

__all__ = [
    "attend",
    "attend_blocks",
    "attend_window",
    "block_scores",
    "index_scores",
    "indexer_loss",
    "merge_states",
    "nominate",
    "rows_of",
    "select_among",
    "select_blocks",
    "slots_of",
    "sparse_attention",
    "topk",
]
