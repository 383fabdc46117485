"""What a new release of vLLM, or of keysieve, might get wrong. Each changes its process for good."""

import functools
import math
import sys

import torch

import keysieve as ks


def _after(owner, name, then):
    method = getattr(owner, name)

    @functools.wraps(method)
    def call(*arguments, **keywords):
        result = method(*arguments, **keywords)
        then(result, *arguments)
        return result

    setattr(owner, name, call)


def scale_in_base_two():
    """The back end's `scale` now holds a factor of log2(e). No name or signature changes."""
    from vllm.v1.attention.backends.mla.flashattn_mla_sparse import FlashAttnMLASparseImpl as Impl

    _after(Impl, "__init__", lambda _, impl, *__: setattr(impl, "scale", impl.scale * math.log2(math.e)))
    attend = Impl.forward_mqa

    @functools.wraps(attend)
    def in_base_two(impl, *arguments):
        scale, impl.scale = impl.scale, impl.scale * math.log(2)
        try:
            return attend(impl, *arguments)
        finally:
            impl.scale = scale

    Impl.forward_mqa = in_base_two


def missing_attribute():
    """The class still declares it, so only a real step finds it gone."""
    from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerPrefillChunkMetadata as Chunk

    slot = Chunk.max_seqlen_k

    def read(chunk):
        if sys._getframe(1).f_globals["__name__"].startswith("keysieve"):  # the engine's own code has the new name
            raise AttributeError("a chunk has no attribute 'max_seqlen_k'")
        return slot.__get__(chunk)

    Chunk.max_seqlen_k = property(read, slot.__set__)


def wrong_attention():
    """One head is lost."""
    _after(ks, "sparse_attention", lambda state, *_: state.out[:, 0].zero_())


def wrong_queries():
    _after(ks, "prepare_queries", lambda results, *_: results[0].neg_())


def wrong_selection(beyond=0):
    """The earliest key of a list that reaches `beyond` is lost, and the last comes twice."""

    def spoil(chosen, *_):
        for lists in (one for one in (chosen.slots, chosen.positions) if one is not None):
            lists[:, 0] = torch.where(chosen.positions[:, -1] >= beyond, lists[:, -1], lists[:, 0])

    _after(ks, "select_tokens", spoil)


def wrong_slots():
    """The positions are right, so only attention after our own selection can tell."""
    _after(ks, "select_tokens", lambda chosen, *_: chosen.slots[:, ::2].clamp_(max=0))


def wrong_attention_on_rank_1():
    from vllm.distributed import get_world_group

    _after(ks, "sparse_attention", lambda state, *_: get_world_group().rank == 1 and state.out.zero_())


def no_warm_up_helper():
    from vllm.v1.worker.gpu import warmup

    from keysieve.integrations.engines.vllm import synthetic

    synthetic.Steps.fit = lambda _: warmup.renamed_in_a_later_release
