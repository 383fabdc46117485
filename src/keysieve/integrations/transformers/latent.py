"""DeepSeek-V3.2 and GLM-5: selected tokens, and latent attention with the up-projections absorbed."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from keysieve.caches.latent import VALUE_DIM, LatentCache
from keysieve.formats.fp8_v32 import FP8_V32
from keysieve.integrations.transformers.absorbed import check_absorbable, matrix_and_bias
from keysieve.integrations.transformers.forward import Attend, Call, Forward, TokenIndex, check_selectable, require
from keysieve.integrations.transformers.step import Step
from keysieve.ops.attention.api import sparse_attention

_ROPE_DIM = 64
_INTERLEAVED = "apply_rotary_pos_emb_interleave"


def _per_head(x: Tensor, matrices: Tensor, spare: int = 0) -> Tensor:
    """`x` [rows, heads, m] times `matrices` [heads, m, n], as dense [rows, heads, n + spare] with no copy."""
    out = x.new_empty(*x.shape[:2], matrices.shape[2] + spare)
    torch.bmm(x.transpose(0, 1), matrices.to(x.dtype), out=out.transpose(0, 1)[..., : matrices.shape[2]])
    return out


class DeepseekV32(Forward):
    stock_name = "DeepseekV32Attention"
    index_rope: ClassVar[str] = "apply_rotary_pos_emb"

    @classmethod
    def check_config(cls, config: Any, fp8: bool) -> None:
        require(config, "kv_lora_rank", VALUE_DIM)
        require(config, "qk_rope_head_dim", _ROPE_DIM)
        TokenIndex.check_config(config, fp8)

    def check_modules(self, loaded: bool) -> None:
        super().check_modules(loaded)
        if self.index == 0 and self.module.indexer is None:
            raise ValueError("layer 0 has no indexer, as if 'shared', but no earlier layer has a selection")

    def check_step(self, step: Step, position_ids: Tensor | None) -> None:
        if self.module.indexer is not None:
            check_selectable("index_topk", self.module.indexer.index_topk, step.end)
        name, dtype = f"layer {self.index}'s kv_b_proj", step.filled_by.dtype
        check_absorbable(name, self.module.kv_b_proj, len(step.mask), dtype, step.mask.device)

    def _turned(self, call: Call, rope: str, x: Tensor, part: slice) -> Tensor:
        """The model's RoPE on `x` [sequences, tokens, heads, 64]."""
        cos, sin = (angles[:, part] for angles in call.arguments["position_embeddings"])
        turned: Tensor = self.stock(rope)(x, x[:, :, :0], cos, sin, unsqueeze_dim=2)[0]
        return turned

    def _rotated(self, call: Call, rope: str, x: Tensor, first: int, part: slice = slice(None)) -> Tensor:
        """`x` [sequences, tokens, heads, dim], with 64 dims from `first` turned."""
        head, middle, tail = x.tensor_split([first, first + _ROPE_DIM], 3)
        return torch.cat([head, self._turned(call, rope, middle, part), tail], 3)

    def store(self, call: Call) -> Attend:
        module, indexer, step = self.module, self.module.indexer, call.step
        keys = module.kv_a_proj_with_mqa(call.hidden)
        keys = torch.cat([module.kv_a_layernorm(keys[..., :VALUE_DIM]), keys[..., VALUE_DIM:]], 2)
        pages = call.pages("latents", step.end, keys.shape[2], FP8_V32)
        cache = LatentCache(pages.buffer)
        keys = self._rotated(call, _INTERLEAVED, keys[:, :, None], VALUE_DIM)
        cache.write(pages.slots(step.positions), keys.flatten(0, 2))
        if indexer is not None:
            index_keys = self._rotated(call, self.index_rope, indexer.k_norm(indexer.wk(call.hidden))[:, :, None], 0)
            index = TokenIndex(call, index_keys[:, :, 0], step.positions, step.end)
        plain = module.qk_nope_head_dim
        up, bias = matrix_and_bias(module.kv_b_proj, call.hidden)
        up = up.unflatten(0, (module.num_heads, -1))

        def attend(part: slice) -> tuple[Tensor, Tensor]:
            hidden = call.hidden[:, part]
            low_rank = module.q_a_layernorm(module.q_a_proj(hidden))
            if indexer is None:
                chosen = call.arguments["prev_topk_indices"][:, part].to(hidden.device)
            else:
                index_q = indexer.wq_b(low_rank).unflatten(2, (indexer.n_heads, -1))
                index_q = self._rotated(call, self.index_rope, index_q, 0, part)
                weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype))
                chosen = index.select(index_q, weights, step.positions[:, part] + 1, indexer.index_topk)

            q = module.q_b_proj(low_rank).unflatten(2, (module.num_heads, -1))
            absorbed = _per_head(q.flatten(0, 1)[..., :plain], up[:, :plain], _ROPE_DIM)
            absorbed[..., VALUE_DIM:] = self._turned(call, _INTERLEAVED, q[..., plain:], part).flatten(0, 1)
            latents = sparse_attention(absorbed.to(call.dtype), cache, pages.slots(chosen), scale=module.scaling)
            values = _per_head(latents.out.to(q.dtype), up[:, plain:].mT)
            if bias is not None:  # the weights sum to 1, and the keys' bias moves all of a row's logits alike
                values += bias.view(module.num_heads, -1)[:, plain:]
            return module.o_proj(values.view(*hidden.shape[:2], -1)), chosen

        return attend


class Glm5(DeepseekV32):
    """A layer with no indexer takes the selection that the layer before it returns."""

    stock_name = "GlmMoeDsaAttention"
    index_rope = _INTERLEAVED

    def passes_selection_on(self) -> bool:
        return "shared" in self.module.config.indexer_types[self.index + 1 : self.index + 2]

    def outputs(self, out: Tensor, chosen: Tensor | None) -> tuple[Tensor | None, ...]:
        return out, None, chosen
