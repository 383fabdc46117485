"""One good call of every public function, with every optional tensor given. Each entry makes (function, arguments)."""

import torch

import keysieve as ks
from keysieve import distributed
from keysieve.compat import deep_gemm, flash_mla, flashinfer, sglang, vllm
from tests.compat import problems
from tests.helpers import FP8, ints


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


def int_zeros(*shape):
    return zeros(*shape, dtype=torch.int32)


def bf16(*shape):
    return zeros(*shape, dtype=torch.bfloat16)


def batch():
    return ks.Batch(int_zeros(2, 1), ints(3, 3))


def state(dim):
    return ks.AttentionState(zeros(2, 4, dim), zeros(2, 4))


def hints():
    out = ks.Selection(int_zeros(2, 4), int_zeros(2, 4), zeros(2, 4))
    return {"k": 4, "hint": int_zeros(2, 4), "hint_shift": ints(0, 0), "out": out}


def tokens():
    return {"q": zeros(2, 4, 128, dtype=FP8), "weights": zeros(2, 4), "cache": ks.IndexCache.empty(2), "batch": batch()}


def blocks():
    return {"q": bf16(2, 4, 128), "cache": ks.IndexCache.empty(2), "batch": batch(), "block_size": 64}


def sparse():
    extra = (ks.LatentCache.empty(1), int_zeros(2, 3))
    arguments = {"q": bf16(2, 4, 576), "cache": ks.LatentCache.empty(1), "slots": int_zeros(2, 4)}
    return arguments | {"scale": 0.1, "sinks": zeros(4), "extra": extra}


def paged():
    return {
        "q": bf16(2, 4, 8),
        "cache": ks.KVCache.empty(1, 4, 2, 8),
        "batch": batch(),
        "scale": 0.1,
        "sinks": zeros(4),
    }


def listed():
    return paged() | {"blocks": int_zeros(2, 2, 3), "block_size": 2}


def per_row(*names):
    return {name: ints(1, 1) for name in names}


def paged_logits(*names):
    (q, *rest), longest = problems.paged_logits(pages=2)
    return dict(zip(("q", "kv_cache", "weights", "context_lens", *names), (q, *rest, None, longest), strict=True))


def ragged_logits(*names):
    return dict(zip(("q", "kv", "weights", *names), problems.ragged_logits(), strict=True))


def paired(arguments):
    return arguments | {"q": (arguments["q"], None)}


def vllms_rows():
    arguments = {"logits": zeros(2, 9), "raw_topk_indices": int_zeros(2, 4), "num_rows": 2}
    return arguments | {"stride0": 9, "stride1": 1, "topk_tokens": 4}


def vllms_persistent():
    arguments = {"logits": zeros(2, 9), "lengths": ints(9, 9), "output": int_zeros(2, 4)}
    return arguments | {"workspace": None, "k": 4, "max_seq_len": 9}


def sglangs_paged():
    arguments = {"scores": zeros(2, 9), "seq_lens": ints(9, 9), "page_tables": int_zeros(2, 9)}
    return arguments | {"out_page_indices": int_zeros(2, 4), "page_size": 1}


def minimax(decode):
    options = problems.minimax_options(128, decode)
    return options if decode else options | {"q": bf16(3, 2, 128), "cu_seqlens": ints(0, 2, 3)}


ARGUMENTS = {
    ks.Batch: lambda: {"page_table": int_zeros(2, 1), "query_starts": ints(0, 1, 2), **per_row("lengths", "visible")},
    # On a GPU a wrong value would fail an assertion, and with it the process.
    ks.Batch.packed: lambda: {"cu_seqlens": ints(0, 1, 3).cpu(), "queries": ints(0, 2).cpu()},
    ks.HintBuffer: lambda: {"requests": 2, "k": 4},
    ks.IndexCache: lambda: {"buffer": zeros(1, 4, 1, 132, dtype=torch.uint8)},
    ks.IndexCache.empty: lambda: {"pages": 1},
    ks.IndexCache.write: lambda: {"self": ks.IndexCache.empty(1), "slots": ints(0, 1), "keys": zeros(2, 128)},
    ks.IndexCache.read: lambda: {"self": ks.IndexCache.empty(1), "slots": ints(0, 1)},
    ks.IndexCache.copy: lambda: {"self": ks.IndexCache.empty(1), **per_row("source_slots", "target_slots")},
    ks.KVCache.copy: lambda: {"self": paged()["cache"], **per_row("source_slots", "target_slots")},
    ks.Batch.new_slots: lambda: {"self": batch(), "rows": 2, "page_size": 4},
    ks.LatentCache: lambda: {"buffer": bf16(1, 4, 576)},
    ks.LatentCache.empty: lambda: {"pages": 1},
    ks.LatentCache.write: lambda: {
        "self": ks.LatentCache.empty(1),
        "slots": ints(0, 1),
        "keys": zeros(2, 512),
        "rope": zeros(2, 64),
    },
    ks.LatentCache.copy: lambda: {"self": ks.LatentCache.empty(1), **per_row("source_slots", "target_slots")},
    ks.KVCache: lambda: {"k": bf16(1, 4, 2, 8), "v": bf16(1, 4, 2, 8)},
    ks.KVCache.empty: lambda: {"pages": 1, "page_size": 4, "kv_heads": 2, "dim": 8},
    ks.KVCache.write: lambda: {"self": paged()["cache"], "slots": ints(0), "k": zeros(1, 2, 8), "v": zeros(1, 2, 8)},
    ks.KVCache.read: lambda: {"self": paged()["cache"], "slots": ints(0)},
    ks.topk: lambda: {
        "scores": zeros(2, 9),
        "page_table": int_zeros(2, 9),
        **per_row("lengths", "starts", "requests"),
        **hints(),
    },
    ks.quantize_index_queries: lambda: {"q": bf16(2, 4, 128), "weights": zeros(2, 4)},
    ks.prepare_queries: lambda: {
        "q_rope": bf16(2, 4, 64),
        "index_q": bf16(2, 4, 128),
        "weights": zeros(2, 4),
        "positions": ints(0, 1),
        "cos_sin": zeros(9, 64),
        "index_cos_sin": zeros(9, 64),
    },
    ks.index_scores: lambda: tokens() | {"out": zeros(2, 64)},
    ks.select_tokens: lambda: tokens() | hints(),
    ks.block_scores: blocks,
    ks.select_blocks: lambda: blocks() | {"k": 4, "out": int_zeros(2, 4, 4)},
    ks.sparse_attention: lambda: sparse() | {"out": state(512)},
    ks.block_attention: lambda: listed() | {"out": state(8)},
    ks.paged_attention: lambda: paged() | {"out": state(8)},
    ks.merge_states: lambda: {"outs": zeros(3, 2, 4, 8), "lses": zeros(3, 2, 4), "sinks": zeros(4), "out": state(8)},
    ks.indexer_loss: lambda: {
        "index_q": bf16(2, 4, 16),
        "weights": zeros(2, 4),
        "index_cache": ks.IndexCache.empty(1, 4, 16, dtype=torch.bfloat16),
        **{name: paged()[name] for name in ("q", "cache", "batch", "scale")},
        "slots": int_zeros(2, 3),
        "lse": zeros(2, 4),
    },
    ks.explain: lambda: {"operation": ks.topk, "scores": zeros(2, 9), "k": 4},
    ks.warm_up: dict,
    ks.leave_sms_free: lambda: {"count": 0},
    distributed.select_tokens: lambda: tokens() | {"k": 4},
    distributed.select_blocks: lambda: blocks() | {"k": 4},
    distributed.sparse_attention: sparse,
    distributed.block_attention: listed,
    deep_gemm.get_num_sms: dict,
    deep_gemm.set_num_sms: lambda: {"num_sms": 0},
    deep_gemm.get_mqa_logits_metadata: lambda: {
        **per_row("cu_seq_len_k_start", "cu_seq_len_k_end"),
        "num_kv_tokens": 1,
        "num_heads": 32,
    },
    deep_gemm.get_paged_mqa_logits_metadata: lambda: {"context_lens": ints(1, 1), "block_size": 64, "num_sms": 132},
    deep_gemm.fp8_paged_mqa_logits: lambda: paged_logits("block_table", "schedule_meta", "max_context_len"),
    deep_gemm.fp8_fp4_paged_mqa_logits: lambda: paired(
        paged_logits("block_tables", "schedule_metadata", "max_model_len")
    ),
    deep_gemm.fp8_mqa_logits: lambda: ragged_logits("cu_seq_len_k_start", "cu_seq_len_k_end"),
    deep_gemm.fp8_fp4_mqa_logits: lambda: paired(ragged_logits("cu_seqlen_ks", "cu_seqlen_ke")) | {"max_seqlen_k": 300},
    flash_mla.get_mla_metadata: dict,
    flash_mla.flash_mla_with_kvcache: lambda: {
        **problems.decode_options(584, 2),
        "tile_scheduler_metadata": None,
        "out": bf16(3, 2, 2, 512),
    },
    flash_mla.flash_mla_sparse_fwd: lambda: problems.prefill_options(True, 2) | {"out": bf16(3, 2, 512)},
    flashinfer.top_k: lambda: {"input": zeros(2, 9), "k": 4},
    flashinfer.top_k_page_table_transform: lambda: {
        "input": zeros(2, 9),
        "src_page_table": int_zeros(2, 9),
        "k": 4,
        "out": int_zeros(2, 4),
        "out_raw_indices": int_zeros(2, 4),
        **per_row("lengths", "row_to_batch", "row_starts", "page_table_row_starts"),
    },
    flashinfer.top_k_ragged_transform: lambda: {
        "input": zeros(2, 9),
        "k": 4,
        **per_row("offsets", "lengths", "row_starts"),
    },
    flashinfer.merge_states: lambda: {"v": zeros(2, 3, 4, 8), "s": zeros(2, 3, 4)},
    flashinfer.merge_state: lambda: dict(zip(("v_a", "s_a", "v_b", "s_b"), (*state(8), *state(8)), strict=True)),
    sglang.plan_topk_v2: lambda: {"seq_lens": ints(9, 9), "out": int_zeros(3, 2)},
    sglang.topk_transform_paged_v2: lambda: sglangs_paged() | {"metadata": None, "out_raw_indices": int_zeros(2, 4)},
    sglang.topk_transform_packed_v2: lambda: sglangs_paged() | per_row("row_starts", "row_to_batch"),
    sglang.topk_transform_ragged_v2: lambda: {
        "scores": zeros(2, 9),
        "out_indices": int_zeros(2, 4),
        **per_row("seq_lens", "out_offsets", "row_starts"),
    },
    sglang.flash_prefill_with_topk_index: lambda: minimax(False),
    sglang.flash_decode_with_topk_idx: lambda: minimax(True),
    vllm.persistent_topk: vllms_persistent,
    vllm.top_k_per_row_prefill: lambda: vllms_rows() | per_row("cu_seqlen_ks", "cu_seqlen_ke"),
    vllm.top_k_per_row_decode: lambda: vllms_rows() | {"next_n": 2, "seq_lens": ints(9)},
}
