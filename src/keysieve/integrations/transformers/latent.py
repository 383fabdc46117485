"""DeepSeek-V3.2 and its relatives: selected tokens, and latent attention with the up-projections absorbed."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from keysieve.caches.index import IndexCache
from keysieve.caches.kv import KVCache
from keysieve.caches.latent import DIMS, VALUE_DIM, LatentCache
from keysieve.errors import UnsupportedValue
from keysieve.formats.fp8_v32 import FP8_V32
from keysieve.integrations.transformers.absorbed import Absorbed, Probed
from keysieve.integrations.transformers.call import Call
from keysieve.integrations.transformers.forward import Attend, Forward
from keysieve.integrations.transformers.index import Taught, TokenIndex, check_selectable
from keysieve.integrations.transformers.recent import Pools
from keysieve.integrations.transformers.step import Step, in_graph
from keysieve.ops.attention.api import paged_attention, sparse_attention
from keysieve.runtime.checks import MAX_HEAD_DIM

_INTERLEAVED, _IN_HALVES = "apply_rotary_pos_emb_interleave", "apply_rotary_pos_emb"


def _per_head(x: Tensor, matrices: Tensor, rest: Tensor | None = None) -> Tensor:
    """`x` [rows, heads, m] times `matrices` [heads, m, n], and then the `rest` of the dims, as one dense tensor."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled():  # neither takes a strided `out`
        out = torch.einsum("rhm,hmn->rhn", x, matrices.to(x.dtype))
        return (out if rest is None else torch.cat([out, rest.to(out.dtype)], 2)).contiguous()
    dims = matrices.shape[2]
    out = x.new_empty(*x.shape[:2], dims + (0 if rest is None else rest.shape[2]))
    torch.bmm(x.transpose(0, 1), matrices.to(x.dtype), out=out.transpose(0, 1)[..., :dims])
    if rest is not None:
        out[..., dims:] = rest
    return out


def _balanced(turned: Tensor, factor: float) -> Tensor:
    """A small latent and its RoPE part share one e4m3 scale, so the keys' part is moved there and the queries' back."""
    return turned if factor == 1 else turned * factor


class _Latents:
    """One call's cache, with the new `keys` [batch, tokens, dim] stored. Their first `rank` dims are the values."""

    def __init__(self, call: Call, keys: Tensor, rank: int) -> None:
        self._call, keys, is_latent = call, keys.flatten(0, 1), rank == VALUE_DIM
        if is_latent and call.fp8 and keys.shape[1] == VALUE_DIM:  # as vLLM does, with zeros for the RoPE part
            keys = torch.nn.functional.pad(keys, (0, FP8_V32.dim() - VALUE_DIM))
        dim = keys.shape[1]
        pages = call.pages("latents", 1, dim, FP8_V32) if is_latent else call.plain_pages("latents", (dim,))
        slots = call.new_slots(pages)
        scale = call.scale("latents")
        (LatentCache(pages.buffer) if is_latent else IndexCache(pages.buffer, scale)).write(slots, keys.detach())
        self._pages = call.tracked(pages, slots, keys)
        buffer = self._pages.buffer
        self.cache: LatentCache | KVCache = (
            LatentCache(buffer) if is_latent else KVCache(buffer[:, :, None], buffer[:, :, None, :rank], scale, scale)
        )

    def attend(
        self, part: slice, q: Tensor, positions: Tensor | None, scale: float, sinks: Tensor | None
    ) -> tuple[Tensor, Taught]:
        """To the keys at `positions`, or else to all."""
        step, options = self._call.step, self._call.options(scale)
        if positions is None:
            slots, batch = None, self._pages.batch(step.positions[:, part] + 1, step.sequences(part))
            out, lse = paged_attention(q, self.cache, batch, sinks=sinks, **options)
        else:
            slots = self._pages.slots(positions, step.sequences(part))
            out, lse = sparse_attention(q, self.cache, slots, sinks=sinks, **options)
        return out, Taught(q, self.cache, slots, scale, lse)


class DeepseekV32(Forward):
    """Its relatives override the parts in which they differ."""

    stock_name = "DeepseekV32Attention"
    model_types: ClassVar[tuple[str, ...]] = ("deepseek_v32",)
    rotates_last_index_dims: ClassVar[bool] = False

    def __init__(self, decoder_layer: Any, index: int) -> None:
        super().__init__(decoder_layer, index)
        self.absorbed = Absorbed()

    @classmethod
    def check_config(cls, config: Any, fp8: bool) -> None:
        rank, rope = config.kv_lora_rank, config.qk_rope_head_dim
        if not (rank + rope in DIMS if rank == VALUE_DIM else rank + rope <= MAX_HEAD_DIM):
            got = f"config.kv_lora_rank is {rank} and config.qk_rope_head_dim is {rope}"
            raise UnsupportedValue(f"{got}; keysieve takes 512 with 64 or 0, or a sum of at most {MAX_HEAD_DIM}")
        TokenIndex.check_config(config, fp8)

    def check_modules(self, loaded: bool) -> None:
        super().check_modules(loaded)
        if self.index == 0 and self.module.indexer is None:
            raise ValueError("layer 0 has no indexer, as if 'shared', but no earlier layer has a selection")

    def probe(self, sequences: int, dtype: torch.dtype, device: torch.device, continues: bool) -> None:
        if not self.is_gathered_late:
            self._check_absorbable(sequences, dtype, device, continues)

    def _check_absorbable(self, sequences: int, dtype: torch.dtype, device: torch.device, continues: bool) -> None:
        module, name = self.module, f"layer {self.index}'s kv_b_proj"
        form = module.kv_lora_rank, sequences, dtype, device
        self.absorbed.check(Probed(name, module.kv_b_proj, module.kv_a_layernorm, *form), thorough=not continues)

    def plain_entries(self, probe: Callable[[int], Tensor]) -> dict[str, Tensor]:
        module, rank = self.module, self.module.kv_lora_rank
        if rank == VALUE_DIM:
            return {}
        keys = module.kv_a_proj_with_mqa(self.decoder_layer.input_layernorm(probe(module.config.hidden_size)))
        return {"latents": module.kv_a_layernorm(probe(rank)), "rope": keys[..., rank:]}

    def check_step(self, step: Step, position_ids: Tensor | None) -> None:
        if self.module.indexer is not None:
            size = self.tokens_per_key()
            check_selectable("index_topk", self.module.indexer.index_topk, step.end // size, size)

    def selectable(self, step: Step) -> Tensor:
        return (step.positions + 1) // self.tokens_per_key()

    def ropes(self) -> tuple[str, str]:
        """The names of the attention's RoPE and the indexer's."""
        return _INTERLEAVED, _IN_HALVES

    def tokens_per_key(self) -> int:
        return 1

    def queries(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The low-rank queries, the heads' [sequences, tokens, heads, dim], and any logits that gate their outputs."""
        module = self.module
        low_rank = module.q_a_layernorm(module.q_a_proj(hidden))
        return low_rank, torch.unflatten(module.q_b_proj(low_rank), 2, (module.num_heads, -1)), None

    def index_keys(self, call: Call) -> tuple[Tensor, Pools | None]:
        """The new index keys, and their pools if they stand for such."""
        indexer = self.module.indexer
        keys = indexer.k_norm(indexer.wk(call.hidden).to(self.index_norm_dtype(call))).to(call.hidden.dtype)
        return self._index_rotated(call, keys[:, :, None], slice(None))[:, :, 0], None

    def index_norm_dtype(self, call: Call) -> torch.dtype:
        return call.hidden.dtype

    def attended(self, chosen: Tensor, position: Tensor) -> Tensor:
        """The positions of the tokens that a selection stands for."""
        return chosen

    def sinks(self) -> Tensor | None:
        return None

    def _turned(self, call: Call, rope: str, x: Tensor, part: slice) -> Tensor:
        """The model's RoPE on `x` [sequences, tokens, heads, RoPE dims]."""
        if not x.shape[3]:
            return x
        cos, sin = call.arguments["position_embeddings"]
        turned: Tensor = self.stock(rope)(x, x[:, :, :0], cos[:, part], sin[:, part], unsqueeze_dim=2)[0]
        return turned

    def _index_rotated(self, call: Call, x: Tensor, part: slice) -> Tensor:
        dims = self.module.qk_rope_head_dim
        if not dims:
            return x
        first = x.shape[3] - dims if self.rotates_last_index_dims else 0
        head, middle, tail = x.tensor_split([first, first + dims], 3)
        return torch.cat([head, self._turned(call, self.ropes()[1], middle, part), tail], 3)

    def _index_queries(self, call: Call, low_rank: Tensor, part: slice) -> tuple[Tensor, Tensor]:
        indexer = self.module.indexer
        q = self._index_rotated(call, torch.unflatten(indexer.wq_b(low_rank.detach()), 2, (indexer.n_heads, -1)), part)
        return q, indexer.weights_proj(call.hidden[:, part].detach().to(indexer.weights_proj.weight.dtype))

    def _values(
        self,
        call: Call,
        q: Tensor,
        latents: _Latents,
        chosen: Tensor | None,
        up: Tensor,
        bias: Tensor | None,
        part: slice,
    ) -> tuple[Tensor, Taught]:
        """Each head's output, [rows, heads, dim], given the up-projection's matrices and biases by head."""
        plain, rank, scale = self.module.qk_nope_head_dim, self.module.kv_lora_rank, self.module.scaling
        content, turned = q.flatten(0, 1)[..., :plain], self._turned(call, self.ropes()[0], q[..., plain:], part)
        turned = _balanced(turned, call.scale("rope") / call.scale("latents"))
        rest = (
            turned.flatten(0, 1) if turned.shape[3] else content.new_zeros(*content.shape[:2], latents.cache.dim - rank)
        )
        absorbed, sinks = _per_head(content, up[:, :plain], rest).to(call.dtype), self.sinks()
        positions = None if chosen is None else self.attended(chosen, call.step.positions[:, part])
        out, taught = latents.attend(part, absorbed, positions, scale, sinks if bias is None else None)
        values = _per_head(out.to(q.dtype), up[:, plain:].mT)
        if bias is not None:  # the weights sum to 1, and the keys' bias moves all of a row's logits alike
            values += bias[:, plain:]
            if sinks is not None:  # but not the sink
                sinks = sinks - scale * (content.float() * bias[:, :plain]).sum(2)
                values *= (taught.lse - sinks).sigmoid()[..., None]
                taught = taught._replace(lse=taught.lse.logaddexp(sinks))
        return values, taught

    def store(self, call: Call) -> Attend:
        module, rank, is_dense = self.module, self.module.kv_lora_rank, call.step.stage == "warm-up"
        earlier: Any = call.arguments.get("prev_topk_indices")
        if module.indexer is None and earlier is None and not is_dense:
            raise ValueError(f"layer {self.index} has no indexer, as if 'shared', but the one before has no selection")
        # A caught call runs without the decoder's checks, and perhaps on other weights.
        if self.is_gathered_late or not (call.step.continues or in_graph(call.hidden)):
            self._check_absorbable(len(call.hidden), call.hidden.dtype, call.hidden.device, call.step.continues)
        keys = module.kv_a_proj_with_mqa(call.hidden)
        turned = self._turned(call, self.ropes()[0], keys[:, :, None, rank:], slice(None))
        turned = _balanced(turned, call.scale("latents") / call.scale("rope"))
        latents = _Latents(call, torch.cat([module.kv_a_layernorm(keys[..., :rank]), turned[:, :, 0]], 2), rank)
        index = None if module.indexer is None else TokenIndex(call, *self.index_keys(call.detached()))
        matrix, bias = self.absorbed.matrix_and_bias(module.kv_b_proj, rank, call.hidden)
        up, bias = (
            torch.unflatten(matrix, 0, (module.num_heads, -1)),
            None if bias is None else bias.view(module.num_heads, -1),
        )

        def attend(part: slice) -> tuple[Tensor, Tensor | None]:
            hidden, chosen = call.hidden[:, part], None
            low_rank, q, gates = self.queries(hidden)
            if index is not None:
                student = self._index_queries(call, low_rank, part)
                if not is_dense:
                    chosen = index.select(part, *student, module.indexer.index_topk // self.tokens_per_key())
            elif not is_dense:
                chosen = call.selection(part, lambda some: earlier[:, part][:, some].to(hidden.device))
            values, taught = self._values(call, q, latents, chosen, up, bias, part)
            if index is not None and call.step.stage is not None:
                index.teach(part, *student, taught)
            values = values.view(*hidden.shape[:2], -1)
            if gates is not None:
                values = (values * gates.flatten(2).float().sigmoid()).to(values.dtype)
            return module.o_proj(values), chosen

        return attend


class Glm5(DeepseekV32):
    """A layer with no indexer takes the selection that the layer before it returns."""

    stock_name = "GlmMoeDsaAttention"
    model_types: ClassVar[tuple[str, ...]] = ("glm_moe_dsa",)

    def ropes(self) -> tuple[str, str]:
        return _INTERLEAVED, _INTERLEAVED

    def passes_selection_on(self) -> bool:
        return "shared" in self.module.config.indexer_types[self.index + 1 : self.index + 2]

    def outputs(self, out: Tensor, chosen: Tensor | None) -> tuple[Tensor | None, ...]:
        return out, None, chosen


class Hunyuan4(Glm5):
    stock_name = "HYV4Attention"
    model_types = ("hy_v4",)
    rotates_last_index_dims = True

    def ropes(self) -> tuple[str, str]:
        """Its file has one or the other, by release."""
        name = _IN_HALVES if self.stock(_INTERLEAVED, None) is None else _INTERLEAVED
        return name, name

    def queries(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        low_rank, q, _ = super().queries(hidden)
        return low_rank, q, self.module.gate_proj(hidden)

    def index_norm_dtype(self, call: Call) -> torch.dtype:
        dtype: torch.dtype = self.module.indexer.k_norm.weight.dtype
        return dtype

    def sinks(self) -> Tensor | None:
        sinks: Tensor = self.module.sinks
        return sinks


class AxK2(DeepseekV32):
    stock_name = "AXK2Attention"
    model_types = ("axk2",)

    def queries(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        module = self.module
        raw = module.q_a_proj(hidden)
        low_rank = module.q_a_layernorm(raw)
        both = torch.unflatten(module.q_gate_proj(torch.cat([low_rank, raw], 2)), 2, (module.num_heads, -1))
        return low_rank, both[..., : module.qk_head_dim], both[..., module.qk_head_dim :]
