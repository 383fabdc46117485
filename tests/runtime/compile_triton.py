"""Compiles the Triton kernels for GPUs that are not here, as the real operations bind them."""

import re

import pytest
import torch

import keysieve as ks
from keysieve.compat import deep_gemm
from keysieve.ops.queries.project import Linear, project_indexer
from keysieve.runtime import device as devices
from keysieve.runtime.triton_kernels import SCRATCH_POINTERS, TritonKernel
from tests.helpers import kernels_of, withhold
from tests.runtime.sass import AFTER_AMPERE, assert_waits_first, dump, sass_of
from tests.sampling import sample


def leaves(types):
    return [leaf for kind in types for leaf in (leaves(kind) if isinstance(kind, tuple) else [kind])]


def facts(kernel, arch):
    compiled = kernel.compile(arch)
    usage = dump(compiled.asm["cubin"], "--dump-resource-usage")
    if kernel.pdl:
        assert_waits_first(True, sass_of(compiled.asm["cubin"]))
    entry = re.search(r"\.entry \w+\((.*?)\)", compiled.asm["ptx"], re.S)[1]
    return {
        "name": compiled.name,
        "shared": compiled.metadata.shared,
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "mma": bool(re.search(r"\bw?g?mma\.", compiled.asm["ptx"])),
        "parameters": entry.count(".param"),
        "packed": sum(kind != "constexpr" for kind in leaves(kernel.types)) + SCRATCH_POINTERS,
        "scratch": compiled.metadata.global_scratch_size + compiled.metadata.profile_scratch_size,
    }


def train(batch, picks):
    q, keys = (torch.zeros(1, heads, 576).bfloat16().requires_grad_() for heads in (16, 1))
    small, index, cache = q[..., :128], keys[..., :128], ks.LatentCache(keys)
    out, lse = ks.sparse_attention(q, cache, picks, scale=0.1)
    loss = ks.indexer_loss(small, lse.detach(), ks.IndexCache(index), q, cache, batch, picks, scale=0.1, lse=lse)
    cache = ks.KVCache(index[None], index[None])
    blocks = ks.block_attention(small, cache, batch, picks[:, :16], scale=0.1).out
    dense = ks.paged_attention(small, cache, batch, scale=0.1).out
    of_blocks = ks.indexer_loss(
        small[:, :1], None, ks.IndexCache(index), small, cache, batch, picks[:, :16], scale=0.1, block_size=32
    )
    sum(one.sum() for one in (out, loss, blocks, dense, of_blocks)).backward()


def warm_up_indexers():
    rows, batch = 16, ks.Batch(torch.arange(16)[None], torch.tensor([16]))
    for heads, dim, lse in ((16, 128, torch.zeros(rows, 2)), (100, 256, None)):
        q, keys = (torch.zeros(rows, count, dim).bfloat16().requires_grad_() for count in (heads, 1))
        teacher = q[:, :2], ks.KVCache(keys[:, None], keys[:, None]), batch
        ks.indexer_loss(q, torch.zeros(rows, heads), ks.IndexCache(keys), *teacher, scale=0.1, lse=lse).sum().backward()


def call_everything():
    table, lengths, slots = torch.zeros(1, 64, dtype=torch.int32), torch.ones(1, dtype=torch.int32), torch.arange(2)
    cache = ks.IndexCache.empty(4)
    cache.write(slots, torch.zeros(2, 128))
    ks.index_scores(torch.zeros(16, 64, 128).bfloat16(), torch.zeros(16, 64), cache, ks.Batch(table, lengths, slots))
    cache = ks.IndexCache.empty(4, 1, 256, dtype=torch.bfloat16)
    ks.index_scores(torch.zeros(1, 100, 256).bfloat16(), torch.zeros(1, 100), cache, ks.Batch(table, lengths))

    q = torch.zeros(1, 64, 128).bfloat16()
    ks.prepare_queries(q[:, :16, :64], q, q[..., 0], lengths, torch.zeros(8, 64), power_of_two_scales=True)
    q = q.to(torch.float8_e4m3fn)
    deep_gemm.fp8_mqa_logits(q[:, :16], (q[0], torch.zeros(64)), torch.zeros(1, 16), lengths, lengths)

    picks, sinks = torch.zeros(1, 2048, dtype=torch.int32), torch.zeros(16)
    for width in (656, 584, 576):
        cache = ks.LatentCache.empty(4, 64, width)
        cache.write(slots, torch.zeros(2, cache.dim))
        extra = (cache, picks) if width == 584 else None
        ks.sparse_attention(torch.zeros(1, 16, cache.dim).bfloat16(), cache, picks, scale=0.1, sinks=sinks, extra=extra)
    for dtype in (torch.float8_e4m3fn, torch.float16):
        cache = ks.KVCache.empty(4, 16, 2, 256, dtype=dtype)
        cache.write(slots, *torch.zeros(2, 2, 2, 256))
        ks.sparse_attention(torch.zeros(1, 16, 256).half(), cache, picks, scale=0.1, sinks=sinks, num_splits=1)
    ks.sparse_attention(torch.zeros(1, 128, 256).half(), cache, picks, scale=0.1)
    latents, extra = ks.LatentCache.empty(4, 64, 576), (ks.LatentCache.empty(4, 64, 656), picks)
    ks.sparse_attention(torch.zeros(1, 64, 576).bfloat16(), latents, picks, scale=0.1, extra=extra)

    ragged, decode, wide = ks.Batch(table, lengths, slots), ks.Batch(table, lengths), torch.zeros(80, 16, 256).half()
    q, blocks = torch.zeros(305, 1, 128).bfloat16(), torch.zeros(1, 2, 16, dtype=torch.int32)
    ks.select_blocks(q, ks.IndexCache.empty(4, 128, dtype=torch.bfloat16), ragged, 16)
    ks.block_scores(q[:1], ks.IndexCache.empty(4), decode, reduce="lse")
    ks.block_scores(wide, ks.IndexCache.empty(4, 1, 256, dtype=torch.float16), decode, block_size=100)
    ks.block_attention(wide[:1], cache, decode, blocks, scale=0.1, sinks=sinks, num_splits=1)
    ks.paged_attention(wide[..., :64], ks.KVCache.empty(4, 1, 2, 64, dtype=torch.float8_e4m3fn), ragged, scale=0.1)

    ragged.new_slots(2, 64)
    cache, pools = ks.IndexCache.empty(4, format="mxfp4_index"), picks[:, :512]
    cache.write(slots, torch.zeros(2, 128))
    ks.select_tokens(q[:1].expand(1, 32, 128), sinks.repeat(1, 2), cache, decode, 512, first=4, return_scores=True)
    for level in ("candidates_out", "candidates"):
        ks.select_tokens(q[:1].expand(1, 32, 128), sinks.repeat(1, 2), cache, decode, 512, **{level: pools})
    q, latents = torch.zeros(1, 8, 512).bfloat16(), ks.LatentCache.empty(4, format="fp8_nope")
    ks.block_attention(q, latents, decode, pools, scale=0.1, block_size=4, tail="own", num_splits=1)

    train(decode, picks)
    with pytest.MonkeyPatch.context() as patch:
        withhold(patch, "sm90", "sm90 by list", "sm90 by range")
        train(decode, picks)
    warm_up_indexers()
    hidden = torch.zeros(2048, 1024).bfloat16()
    linears = [Linear(hidden[:features], hidden[:features, 0]) for features in (2048, 128, 16)]
    project_indexer(hidden[:1], linears, *hidden[:2, None], picks[0, :64])
    q, cache = torch.zeros(1, 4, 128).bfloat16().expand(600, -1, -1), ks.KVCache.empty(4, 64, 1, 128)
    ks.sparse_attention(q, cache, picks.expand(600, -1), scale=0.1, num_splits=1)

    # A fixed integer argument that equals 1 becomes a constant, which is a program of its own.
    one, cache = torch.zeros(1, 1, 1).bfloat16(), ks.IndexCache.empty(1, 1, 1, dtype=torch.bfloat16)
    cache.write(lengths, one[0])
    ks.index_scores(one, one[0], cache, ks.Batch(table[:, :1], lengths, visible=lengths))
    ks.sparse_attention(one, ks.KVCache(one[None], one[None]), picks[:, :1], scale=1.0)
    ks.select_blocks(one, cache, ks.Batch(table[:, :1], lengths), 1, block_size=1)
    ks.block_attention(
        one, ks.KVCache(one[None], one[None]), ks.Batch(table[:, :1], lengths), blocks[:, :1, :1], scale=1
    )
    ks.merge_states(one[None], one.float())


def forced_instructions():
    """Those that Ampere lacks, in the kernels with MMAs and FP8 that an H100 gets under KEYSIEVE_PORTABLE=1."""
    gpu, batch = devices.Gpu((9, 0), 132, portable=True), ks.Batch(torch.zeros(1, 4).int(), torch.ones(1).int())
    devices.gpu_of = lambda _: gpu
    q, fp8 = torch.zeros(64, 4, 128).bfloat16(), {"dtype": torch.float8_e4m3fn}

    def calls():
        ks.paged_attention(q, ks.KVCache.empty(4, 64, 1, 128, **fp8), batch, scale=0.1, num_splits=1)
        ks.block_scores(q.to(**fp8), ks.IndexCache.empty(4, 128, **fp8), batch)

    return {one.name: re.findall(AFTER_AMPERE, sass_of(one.build(gpu.target).cubin)) for one in kernels_of(calls)}


def compile_all(capability, one_in):
    """One in so many of each kernel's variants. It needs a process in which Triton does not interpret."""
    gpu = devices.Gpu(capability, 132)
    devices.gpu_of = lambda _: gpu
    kernels = [one for one in kernels_of(call_everything) if isinstance(one, TritonKernel)]
    kernels.sort(key=lambda one: repr((one.types, one.constants)))
    variants = [[one for one in kernels if one.function is function] for function in {one.function for one in kernels}]
    return [facts(one, gpu.arch) for own in variants for one in sample(own, one_in)]
