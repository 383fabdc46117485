"""One rank's share of a step with sharded queries, on one GPU."""

import types

import torch


def take_one_share(rank: int, ranks: int) -> None:
    """Makes an engine that starts afterwards shard prefill queries as one of `ranks` would. Other rows get zeros.

    The other ranks' heads are copies of its own.
    """
    from vllm.model_executor.layers.attention import mla_attention, sparse_mla_attention
    from vllm.models.deepseek_v32 import attention
    from vllm.v1.attention.ops import shardq

    impl, init = sparse_mla_attention.SparseMLACommonImpl, sparse_mla_attention.SparseMLACommonImpl.__init__

    def init_sharded(self, *arguments, **keywords):
        init(self, *arguments, **keywords)
        self.use_shardq = True

    def shard(q, split):
        q = torch.cat(q, -1)
        return q[: split.num_decode_tokens], q[split.num_decode_tokens + split.local_token_ids].repeat(1, ranks, 1)

    def unshard(out, split, decode_out):
        heads, decodes = out.shape[1] // ranks, split.num_decode_tokens
        whole = out.new_zeros(decodes + len(split.token_ids), heads, out.shape[2])
        whole[decodes + split.local_token_ids] = out[:, rank * heads : (rank + 1) * heads]
        if decode_out is not None:
            whole[:decodes] = decode_out
        return whole

    impl.__init__, attention.shard_q, attention.unshard_out = init_sharded, shard, unshard
    shardq.get_tp_group = lambda: types.SimpleNamespace(world_size=ranks, rank_in_group=rank)
    mla_attention.allocate_shardq_buffers = lambda *_: None
