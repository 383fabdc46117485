"""Where keysieve enters SGLang 1.0."""

import contextlib
from collections.abc import Iterator
from typing import Any

from keysieve.compat import sglang
from keysieve.integrations.engines import plugin as plugins
from keysieve.integrations.engines.hooks import Hook, after, follow, install
from keysieve.integrations.engines.plugin import Function, Plugin
from keysieve.integrations.engines.sglang import blocks, compressed, latent, needs, outputs, tokens
from keysieve.integrations.engines.sglang.scheduler import Follower
from keysieve.runtime.device import current_multiprocessors, leave_sms_free

_OPS, _LAYERS = "sglang.kernels.ops.attention", "sglang.srt.layers.attention"
_INDEXER, _BACKEND = f"{_LAYERS}.dsa.dsa_indexer:Indexer", f"{_LAYERS}.dsa_backend:DeepseekSparseAttnBackend"
HOOKS = [
    Hook(
        "topk", f"{_OPS}.dsv4.topk:topk_transform_paged_v2", sglang.topk_transform_paged_v2, outputs=outputs.paged_topk
    ),
    Hook(
        "topk",
        f"{_OPS}.dsv4.topk:topk_transform_ragged_v2",
        sglang.topk_transform_ragged_v2,
        outputs=outputs.ragged_topk,
    ),
    Hook(
        "topk",
        f"{_OPS}.dsv4.topk:topk_transform_packed_v2",
        sglang.topk_transform_packed_v2,
        outputs=outputs.paged_topk,
    ),
    Hook("indexer", f"{_INDEXER}._paged_mqa_logits", tokens.paged_mqa_logits, outputs=outputs.paged_logits),
    Hook("indexer", f"{_INDEXER}._get_topk_ragged", tokens.get_topk_ragged, needs=needs.TOKEN_INDEXER),
    Hook(
        "indexer",
        f"{_OPS}.minimax_sparse.prefill.flash_with_topk_idx:flash_prefill_with_topk_index",
        sglang.flash_prefill_with_topk_index,
        outputs=outputs.blocks,
    ),
    Hook(
        "indexer",
        f"{_LAYERS}.dsv4.indexer:C4IndexerBackendMixin.forward_c4_indexer",
        compressed.forward_c4_indexer,
        needs=needs.COMPRESSED_INDEXER,
    ),
    Hook(
        "attention",
        f"{_LAYERS}.deepseek_v4_backend:DeepseekV4AttnBackend._forward_attention",
        compressed.forward_attention,
        needs=needs.COMPRESSED_ATTENTION,
    ),
    Hook(
        "attention",
        f"{_OPS}.minimax_sparse.prefill.topk_sparse:flash_prefill_with_gqa_share_sparse",
        blocks.prefill_attention,
        outputs=outputs.vectors,
    ),
    *(
        Hook("attention", f"{_BACKEND}._{ours.__name__}", ours, needs=needs.LATENT, outputs=outputs.vectors)
        for ours in (latent.forward_fa3, latent.forward_flashmla_sparse, latent.forward_flashmla_kv)
    ),
]


def _with_our_sms_too(configure: Function) -> Function:
    @contextlib.contextmanager
    def both(num_sms: int | None) -> Iterator[None]:
        with configure(num_sms), contextlib.ExitStack() as undo:
            if num_sms:
                undo.callback(leave_sms_free, leave_sms_free(max(0, current_multiprocessors() - num_sms)))
            yield

    return both


def start(setting: str) -> None:
    plugin = Plugin("sglang", setting)

    def enter(_: object) -> None:
        if plugins.active is not None:  # a drafter has a model runner of its own
            return
        install(plugin, HOOKS)
        Follower(plugin)
        target = "sglang.srt.layers.deep_gemm_wrapper:configure_deep_gemm_num_sms"
        follow(plugin, target, "the free SMs", _with_our_sms_too)

    def under_ray(arguments: Any) -> None:
        if arguments.use_ray:
            for stage in sorted(plugin.settings.stages):
                plugin.give_up(stage, "SGLang's Ray actors load no plugin, so keysieve is absent", faulty=False)
            plugin.insist()

    after(plugin, "sglang.srt.server_args:ServerArgs.resolve_once", under_ray, "the server's arguments")
    runner = "sglang.srt.model_executor.model_runner:ModelRunner"
    after(plugin, f"{runner}.init_torch_distributed", enter)
