"""MiniMax-M3: grouped-query attention over selected blocks, or in a layer with no indexer over every key."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keysieve.caches.index import IndexCache
from keysieve.integrations.transformers.cache import Pages
from keysieve.integrations.transformers.call import Call
from keysieve.integrations.transformers.forward import Attend, Forward, check_own_positions, require
from keysieve.integrations.transformers.index import all_of, check_selectable
from keysieve.integrations.transformers.step import Step
from keysieve.ops.attention.api import block_attention, paged_attention
from keysieve.ops.blocks.select_blocks import select_blocks
from keysieve.ops.indexer_loss.api import indexer_loss
from keysieve.runtime import checks
from keysieve.runtime.sizes import ceil_div

_PAGE_SIZE = 128


class MiniMaxM3(Forward):
    stock_name = "MiniMaxM3VLAttention"
    model_types = ("minimax_m3_vl", "minimax_m3_vl_text")
    dtypes = checks.HALVES

    @classmethod
    def check_config(cls, config: Any, fp8: bool) -> None:
        checks.integer("config.head_dim", config.head_dim, 1, limit=checks.MAX_HEAD_DIM)
        if set(config.layer_types) != {"full_attention"}:
            require(config, "index_n_heads", config.num_key_value_heads, ", one for each KV head")
            checks.integer("config.index_head_dim", config.index_head_dim, 1, limit=checks.MAX_HEAD_DIM)
            checks.integer("config.index_topk_blocks", config.index_topk_blocks, 1, limit=checks.MAX_KEYS)
            checks.integer("config.index_local_blocks", config.index_local_blocks, 0, config.index_topk_blocks)

    def check_step(self, step: Step, position_ids: Tensor | None) -> None:
        indexer = self.module.indexer
        if indexer is None:
            return
        check_selectable("index_topk_blocks", indexer.topk_blocks, ceil_div(step.end, indexer.block_size))
        if "position_ids" in inspect.signature(self.stock("MiniMaxM3VLIndexer").forward).parameters:
            check_own_positions(step, position_ids)

    def selects(self) -> bool:
        return self.module.indexer is not None

    def selectable(self, step: Step) -> Tensor:
        indexer = self.module.indexer
        blocks: Tensor = step.positions // indexer.block_size + 1
        return blocks[..., None].expand(-1, -1, indexer.num_heads)

    def plain_entries(self, probe: Callable[[int], Tensor]) -> dict[str, Tensor]:
        module, hidden = self.module, self.decoder_layer.input_layernorm(probe(self.module.config.hidden_size))
        index = {} if module.indexer is None else {"index": module.indexer.k_norm(probe(module.indexer.head_dim))}
        return index | {"keys": module.k_norm(probe(module.head_dim)), "values": module.v_proj(hidden)}

    def _heads(self, call: Call, projection: Any, norm: Any, dim: int, part: slice = slice(None)) -> Tensor:
        """Projected, normed and rotated: [sequences, tokens, heads, dim]."""
        cos, sin = (angles[:, part, :dim] for angles in call.arguments["position_embeddings"])
        x = norm(torch.unflatten(projection(call.hidden[:, part]), 2, (-1, dim)))
        turned: Tensor = self.stock("apply_rotary_pos_emb")(x, x[:, :, :0], cos, sin, unsqueeze_dim=2)[0]
        return turned

    def _index(self, call: Call) -> IndexCache:
        indexer = self.module.indexer
        keys = self._heads(call, indexer.k_proj, indexer.k_norm, indexer.head_dim)[:, :, 0].flatten(0, 1)
        pages = call.plain_pages("index", keys.shape[1:], _PAGE_SIZE)
        slots = call.new_slots(pages)
        IndexCache(pages.buffer, call.scale("index")).write(slots, keys.detach())
        return IndexCache(call.tracked(pages, slots, keys).buffer, call.scale("index"))

    def _select(self, call: Call, part: slice, q: Tensor, index: IndexCache, pages: Pages) -> Tensor:
        indexer, every, sequences = self.module.indexer, call.step.positions[:, part] + 1, call.step.sequences(part)

        def by_scores(some: slice) -> Tensor:
            if indexer.topk_blocks > checks.MAX_K:
                return all_of(self.selectable(call.step)[:, part][:, some], indexer.topk_blocks)
            seen = every[:, some]
            batch = pages.batch(seen, None if sequences is None else sequences[:, some])
            sizes = {"block_size": indexer.block_size, "local": indexer.local_blocks}
            blocks = select_blocks(q[:, some].flatten(0, 1), index, batch, indexer.topk_blocks, **sizes)
            return torch.unflatten(blocks, 0, seen.shape)

        return call.selection(part, by_scores)

    def store(self, call: Call) -> Attend:
        module, indexer, step = self.module, self.module.indexer, call.step
        keys = self._heads(call, module.k_proj, module.k_norm, module.head_dim)
        pages, cache = call.keys_and_values(keys, module.v_proj(call.hidden).view(keys.shape), _PAGE_SIZE)
        index, options = None if indexer is None else self._index(call.detached()), call.options(module.scaling)

        def attend(part: slice) -> tuple[Tensor, Tensor | None]:
            seen, chosen, blocks, size = step.positions[:, part] + 1, None, None, None
            heads = self._heads(call, module.q_proj, module.q_norm, module.head_dim, part)
            q, batch = heads.flatten(0, 1).to(call.dtype), pages.batch(seen, step.sequences(part))
            if index is not None:
                index_q = self._heads(call.detached(), indexer.q_proj, indexer.q_norm, indexer.head_dim, part)
                index_q = index_q.to(call.dtype)
                chosen = None if step.stage == "warm-up" else self._select(call, part, index_q, index, pages)
            if chosen is None or chosen.shape[3] > checks.MAX_K:
                out, lse = paged_attention(q, cache, batch, **options)
            else:
                blocks, size = chosen.flatten(0, 1), indexer.block_size
                out, lse = block_attention(q, cache, batch, blocks, block_size=size, **options)
            if index is not None and step.stage is not None:
                both = index_q.flatten(0, 1), None, index, q, cache
                call.keep_loss(indexer_loss(*both, batch, blocks, scale=module.scaling, lse=lse, block_size=size))
            return module.o_proj(out.view(*seen.shape, -1).to(call.hidden.dtype)), chosen

        return attend
