"""GLM-5.3-Flash and Qwen3.8-Flash-Next: an index key for each pool of tokens, and attention to the tokens."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keysieve.integrations.transformers.call import Call
from keysieve.integrations.transformers.forward import Attend, Forward, require
from keysieve.integrations.transformers.index import TokenIndex, check_selectable
from keysieve.integrations.transformers.latent import Glm5
from keysieve.integrations.transformers.recent import Pools, after_recent, touched_pools
from keysieve.integrations.transformers.step import Step
from keysieve.ops.attention.api import sparse_attention
from keysieve.runtime import checks


def _new_pools(call: Call, states: Tensor, size: int) -> tuple[Tensor, Pools]:
    """The new tokens' `states` in pools, [batch, n, size, dim], and those pools."""
    pools = touched_pools(call, size)
    return pools.members(call, after_recent(call, "pool", states, size - 1)), pools


def _tokens_of(pools: Tensor, position: Tensor, size: int) -> Tensor:
    """The positions that rows attend to: those of their unfinished pool, and then those of their selected `pools`."""
    position = position[..., None]
    every = torch.cat([(position + 1) // size, pools], 2)
    tokens = (every[..., None] * size + torch.arange(size, dtype=pools.dtype, device=pools.device)).flatten(2)
    return torch.where(tokens <= position, tokens.clamp(min=-1), -1)


class Glm5Next(Glm5):
    stock_name = "Glm5NextTextAttention"
    model_types = ("glm5_next", "glm5_next_text")
    has_indexer_loss = False
    bypassed_weights = (("indexer", "index_kpool_compress_gate"),)

    @classmethod
    def check_config(cls, config: Any, fp8: bool) -> None:
        super().check_config(config, fp8)
        require(config, "index_kpool_always_select_tail", True)

    def tokens_per_key(self) -> int:
        size: int = self.module.config.index_kpool
        return size

    def index_keys(self, call: Call) -> tuple[Tensor, Pools]:
        """A pool's key is a softmax-weighted sum of its tokens', in each dim."""
        indexer = self.module.indexer
        gates = torch.nn.functional.linear(call.hidden, indexer.index_kpool_compress_gate)
        states = torch.cat([indexer.k_norm(indexer.wk(call.hidden)), gates], 2)
        members, pools = _new_pools(call, states, self.tokens_per_key())
        keys, gates = members.chunk(2, 3)
        weights = (gates.float() + indexer.index_kpool_compress_ape.float()).softmax(2)
        return (weights.to(keys.dtype) * keys).sum(2), pools

    def attended(self, chosen: Tensor, position: Tensor) -> Tensor:
        return _tokens_of(chosen, position, self.tokens_per_key())


def _forget_position_ids(call: Call) -> None:
    """Some releases of Qwen's decoder keep them in the cache, and then make all tokens' angles in each later call."""
    call.layer.indexer_position_ids = None
    if hasattr(cache := call.arguments.get("past_key_values"), "position_ids"):
        delattr(cache, "position_ids")


class Qwen4Exp(Forward):
    stock_name = "Qwen4ExpTextAttention"
    model_types = ("qwen4_exp", "qwen4_exp_text")
    dtypes = checks.HALVES
    has_indexer_loss = False

    @classmethod
    def check_config(cls, config: Any, fp8: bool) -> None:
        checks.integer("config.head_dim", config.head_dim, 1, limit=checks.MAX_HEAD_DIM)
        TokenIndex.check_config(config, fp8, "indexer_budget", "indexer_head_dim")

    def check_step(self, step: Step, position_ids: Tensor | None) -> None:
        size = self.module.indexer.compress_ratio
        check_selectable("indexer_budget", self.module.indexer.token_budget, step.end // size, size)

    def selectable(self, step: Step) -> Tensor:
        size: int = self.module.indexer.compress_ratio
        return (step.positions + 1) // size

    def plain_entries(self, probe: Callable[[int], Tensor]) -> dict[str, Tensor]:
        """The layer's input is a gated mean of normed streams."""
        module, config = self.module, self.module.config
        streams = self.decoder_layer.attn_hyper_connection.hc_norm(probe(config.hc_count * config.hidden_size))
        values = module.v_proj(streams.reshape(len(streams), -1, config.hidden_size))
        return {"keys": module.k_norm(probe(module.head_dim)), "values": values}

    def _rotated(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """`x` is [sequences, tokens, heads, dim]."""
        turned: Tensor = self.stock("apply_rotary_pos_emb")(x, cos=cos, sin=sin, unsqueeze_dim=2)
        return turned

    def _index(self, call: Call, keys: Tensor, cos: Tensor, sin: Tensor) -> TokenIndex:
        """A pool's key is its tokens' mean, normed, and rotated as its first token is."""
        indexer, shape = self.module.indexer, (*keys.shape[:2], -1)
        states = torch.cat([keys, cos.expand(shape), sin.expand(shape)], 2)
        members, pools = _new_pools(call, states, indexer.compress_ratio)
        dim = keys.shape[2]
        pooled = indexer.k_layernorm(members[..., :dim].float().mean(2).to(keys.dtype))
        turned = self._rotated(pooled[:, :, None], *members[:, :, 0, dim:].chunk(2, 2))
        return TokenIndex(call, turned[:, :, 0], pools)

    def store(self, call: Call) -> Attend:
        module, indexer, step = self.module, self.module.indexer, call.step
        _forget_position_ids(call)
        size, (cos, sin) = indexer.compress_ratio, call.arguments["position_embeddings"]
        keys = self._rotated(
            module.k_norm(torch.unflatten(module.k_proj(call.hidden), 2, (-1, module.head_dim))), cos, sin
        )
        pages, cache = call.keys_and_values(keys, module.v_proj(call.hidden).view(keys.shape))
        index_heads = torch.unflatten(indexer.index_qk_proj(call.hidden), 2, (-1, indexer.index_head_dim))
        index = self._index(call, index_heads[:, :, -1], cos, sin)

        def attend(part: slice) -> tuple[Tensor, Tensor]:
            hidden, position, angles = call.hidden[:, part], step.positions[:, part], (cos[:, part], sin[:, part])
            index_q = self._rotated(indexer.q_layernorm(index_heads[:, part, :-1]), *angles)
            weights = index_q.new_ones(index_q.shape[:3], dtype=torch.float32)
            chosen = index.select(part, index_q, weights, indexer.token_budget // size)
            q, gates = torch.unflatten(module.q_proj(hidden), 2, (-1, 2 * module.head_dim)).chunk(2, 3)
            q = self._rotated(module.q_norm(q), *angles).flatten(0, 1).to(call.dtype)
            slots = pages.slots(_tokens_of(chosen, position, size), step.sequences(part))
            out, _ = sparse_attention(q, cache, slots, **call.options(module.scaling))
            return module.o_proj((out.view(gates.shape).to(gates.dtype) * gates.sigmoid()).flatten(2)), chosen

        return attend
