"""DeepSeek-V4: a window of raw tokens, compressed entries and a sink, in one softmax."""

import math
from typing import Any

import torch
from torch import Tensor

from keysieve.caches.latent import VALUE_DIM, LatentCache
from keysieve.formats.fp8_v4 import FP8_V4
from keysieve.integrations.transformers.cache import PAGE_SIZE
from keysieve.integrations.transformers.call import Call
from keysieve.integrations.transformers.forward import Attend, Forward, check_own_positions, require
from keysieve.integrations.transformers.index import Taught, TokenIndex, all_of, check_selectable
from keysieve.integrations.transformers.recent import Pools, after_recent, touched_pools
from keysieve.integrations.transformers.step import Step
from keysieve.ops.attention.api import paged_attention, sparse_attention
from keysieve.ops.merge.api import merge_states
from keysieve.runtime.sizes import ceil_div


class DeepseekV4(Forward):
    stock_name = "DeepseekV4Attention"
    model_types = ("deepseek_v4",)
    needs_own_position_ids = True  # entries are rotated by their own positions, so queries must count the same way
    bypassed_weights = (("compressor", "position_bias"), ("compressor.indexer", "position_bias"))

    @classmethod
    def check_config(cls, config: Any, fp8: bool) -> None:
        require(config, "head_dim", VALUE_DIM)
        TokenIndex.check_config(config, fp8)

    def check_step(self, step: Step, position_ids: Tensor | None) -> None:
        indexer = getattr(self.module.compressor, "indexer", None)
        if indexer is not None:
            check_selectable("index_topk", indexer.index_topk, step.end // indexer.compress_rate)
        if self.stock("create_compression_mask", None) is None:  # before it, `position_ids` masked the entries
            check_own_positions(step, position_ids)

    def selects(self) -> bool:
        return getattr(self.module.compressor, "indexer", None) is not None

    def selectable(self, step: Step) -> Tensor:
        rate: int = self.module.compressor.compress_rate
        return (step.positions + 1) // rate

    def _rotated(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """`x` is [sequences, tokens, heads, dim]."""
        turned: Tensor = self.stock("apply_rotary_pos_emb")(x, cos, sin, unsqueeze_dim=2)
        return turned

    def _entries(self, call: Call, name: str, source: Any) -> tuple[Tensor, Pools]:
        """The entries that the new tokens may complete, and their pools.

        An entry is a softmax-weighted sum, in each dim, over its own run of tokens. Where the projections are twice as
        wide as an entry, it takes their second half from those, and their first half from the run before.
        """
        rate, dim = source.compress_rate, source.head_dim
        runs = source.position_bias.shape[1] // dim
        values, gates = (
            after_recent(call, f"{name} {what}", projection(call.hidden), runs * rate - 1)
            for what, projection in (("values", source.kv_proj), ("gates", source.gate_proj))
        )
        pools, parts, logits = touched_pools(call, rate), [], []
        for run in range(runs):
            back, half = runs - 1 - run, slice(run * dim, (run + 1) * dim)
            parts.append(pools.members(call, values[..., half], back))
            logit = pools.members(call, gates[..., half], back) + source.position_bias[:, half]
            logits.append(logit.masked_fill(pools.numbers[..., None, None] < back, -math.inf))
        weights = torch.cat(logits, 2).float().softmax(2)
        pooled = source.kv_norm((torch.cat(parts, 2) * weights).sum(2).to(values.dtype))
        angles = source.rotary_emb(pooled, position_ids=pools.numbers * rate, layer_type="compress")
        return self._rotated(pooled[:, :, None], *angles)[:, :, 0], pools

    def _window(self, call: Call, keys: Tensor) -> tuple[LatentCache, Tensor]:
        """A cache of the new and recent tokens for this call alone, and the new ones' slots in it."""
        step, keep = call.step, self.module.sliding_window - 1
        recent = after_recent(call, "window", keys, keep)
        first = torch.arange(len(recent), device=keys.device)[:, None] * recent.shape[1]
        slots, recent = first + keep + step.positions - step.before, recent.flatten(0, 1)
        if not call.fp8:
            return LatentCache(recent[:, None].to(call.dtype)), slots
        cache = LatentCache.empty(ceil_div(len(recent), PAGE_SIZE), PAGE_SIZE, format=FP8_V4.name, device=keys.device)
        cache.write(torch.arange(len(recent), device=keys.device), recent)
        return cache, slots

    def store(self, call: Call) -> Attend:
        module, compressor, step = self.module, self.module.compressor, call.step
        indexer, device = getattr(compressor, "indexer", None), call.hidden.device
        cos, sin = call.arguments["position_embeddings"][module.rope_layer_type]
        keys = self._rotated(module.kv_norm(module.kv_proj(call.hidden))[:, :, None], cos, sin)
        window, own_slots = self._window(call, keys[:, :, 0])
        back = torch.arange(module.sliding_window, device=device)
        if compressor is not None:
            pages = call.pages("entries", compressor.compress_rate, VALUE_DIM, FP8_V4)
            entries, pools = self._entries(call, "compressor", compressor)
            written, entries = pages.slots(pools.finished, pools.sequences), entries.flatten(0, 1)
            LatentCache(pages.buffer).write(written, entries.detach())
            cache = LatentCache(call.tracked(pages, written, entries).buffer)
        if indexer is not None:
            index = TokenIndex(call, *self._entries(call.detached(), "indexer", indexer))

        def attend(part: slice) -> tuple[Tensor, Tensor | None]:
            hidden, position, angles = call.hidden[:, part], step.positions[:, part], (cos[:, part], sin[:, part])
            low_rank, chosen, listed = module.q_a_norm(module.q_a_proj(hidden)), None, None
            if indexer is not None:
                index_q = torch.unflatten(indexer.q_b_proj(low_rank.detach()), 2, (indexer.num_heads, -1))
                student = self._rotated(index_q, *angles), indexer.scorer.weights_proj(hidden.detach())
                if step.stage != "warm-up":
                    chosen = index.select(part, *student, indexer.index_topk)
                    listed = pages.slots(chosen, step.sequences(part))
            elif compressor is not None and not step.batch_invariant:  # the list's width would change a row's bits
                width = step.end // compressor.compress_rate // PAGE_SIZE * PAGE_SIZE + PAGE_SIZE
                listed = pages.slots(all_of(self.selectable(step)[:, part], width), step.sequences(part))

            heads = self._rotated(
                module.q_b_norm(torch.unflatten(module.q_b_proj(low_rank), 2, (module.num_heads, -1))), *angles
            )
            q, options = heads.flatten(0, 1).to(call.dtype), call.options(module.scaling)
            slots = torch.where(back <= position[..., None], own_slots[:, part, None] - back, -1).int().flatten(0, 1)
            if compressor is None or listed is not None:
                extra = None if listed is None else (cache, listed)
                out, lse = sparse_attention(q, window, slots, sinks=module.sinks, extra=extra, **options)
            else:
                batch = pages.batch(self.selectable(step)[:, part], step.sequences(part))
                one, two = sparse_attention(q, window, slots, **options), paged_attention(q, cache, batch, **options)
                parts = torch.stack([one.out, two.out]), torch.stack([one.lse, two.lse])
                out, lse = merge_states(*parts, sinks=module.sinks)
            if indexer is not None and step.stage is not None:
                index.teach(part, *student, Taught(q, cache, listed, module.scaling, lse))
            # The values are the keys, so they carry a rotation, which the query's own undoes.
            out = self._rotated(out.view(heads.shape).to(heads.dtype), angles[0], -angles[1])
            groups = module.o_a_proj(out.reshape(*hidden.shape[:2], module.config.o_groups, -1))
            return module.o_b_proj(groups.flatten(2)), chosen

        return attend
