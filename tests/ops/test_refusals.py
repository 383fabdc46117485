"""Bad arguments are refused by name, before anything is written."""

import re

import pytest
import torch

import keysieve as ks
from tests.helpers import FP8, ints


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


def int_zeros(*shape):
    return zeros(*shape, dtype=torch.int32)


def topk(scores=None, k=4, **arguments):
    return ks.topk(zeros(2, 9) if scores is None else scores, k, **arguments)


def select(**changes):
    arguments = {"q": zeros(2, 4, 128, dtype=FP8), "weights": zeros(2, 4), "cache": ks.IndexCache.empty(2), "k": 4}
    return ks.select_tokens(**arguments | {"batch": ks.Batch(int_zeros(2, 1), ints(3, 3))} | changes)


def attend(**changes):
    arguments = {
        "q": zeros(2, 3, 576, dtype=torch.bfloat16),
        "cache": ks.LatentCache.empty(1),
        "slots": int_zeros(2, 4),
    }
    return ks.sparse_attention(**arguments | {"scale": 0.1} | changes)


def select_blocks(**changes):
    arguments = {"q": zeros(2, 4, 128).half(), "cache": ks.IndexCache.empty(2), "k": 4}
    return ks.select_blocks(**arguments | {"batch": ks.Batch(int_zeros(2, 1), ints(3, 3))} | changes)


def attend_pages(**changes):
    arguments = {"q": zeros(2, 4, 8).bfloat16(), "cache": ks.KVCache.empty(1, 4, 2, 8), "scale": 0.1}
    operation = ks.block_attention if "blocks" in changes else ks.paged_attention
    return operation(**arguments | {"batch": ks.Batch(int_zeros(2, 1), ints(3, 3))} | changes)


REFUSALS = {
    "scores is a list; it takes a tensor": lambda: topk([1.0]),
    "scores has shape [9]; it takes [rows, width]": lambda: topk(zeros(9)),
    "scores has dtype float64; it takes float32 or bfloat16 or float16": lambda: topk(zeros(2, 9).double()),
    "scores is on meta; it takes a CPU or CUDA tensor": lambda: topk(zeros(2, 9).to("meta")),
    "scores' width is 4194305; it takes 0 to 4194304": lambda: topk(zeros(1, 1).expand(1, 2**22 + 1)),
    "k is 4097; it takes 0 to 4096": lambda: topk(k=4097),
    "k is a float; it takes an int": lambda: topk(k=4.0),
    "lengths has shape [3]; it takes [2]": lambda: topk(lengths=int_zeros(3)),
    "starts has dtype float32; it takes int32 or int64": lambda: topk(starts=zeros(2)),
    "lengths is on meta; it must be on cpu": lambda: topk(lengths=int_zeros(2).to("meta")),
    "page_table has 1 rows; it takes one for each of the 2": lambda: topk(page_table=int_zeros(1, 9)),
    "page_size is 0": lambda: topk(page_table=int_zeros(2, 9), page_size=0),
    "hint has shape [2, 5]; it takes [rows or requests, 4]": lambda: topk(hint=int_zeros(2, 5)),
    "hint has 3 rows": lambda: topk(hint=int_zeros(3, 4)),
    "hint_shift has shape [1]": lambda: topk(hint=int_zeros(2, 4), hint_shift=ints(1)),
    "HintBuffer for up to 1 rows": lambda: topk(hint=ks.HintBuffer(1, 4)),
    "out.positions is given with a HintBuffer": lambda: topk(
        hint=ks.HintBuffer(2, 4), out=ks.Selection(int_zeros(2, 4))
    ),
    "out is a Tensor; it takes a keysieve Selection": lambda: topk(out=int_zeros(2, 4)),
    "out holds no buffer": lambda: topk(out=ks.Selection()),
    "out.positions has dtype int64": lambda: topk(out=ks.Selection(int_zeros(2, 4).long())),
    "out.positions is a broadcast view": lambda: topk(out=ks.Selection(int_zeros(1, 4).expand(2, 4))),
    "out.slots is given without a page_table": lambda: topk(out=ks.Selection(slots=int_zeros(2, 4))),
    "return_scores is set but out.scores is None": lambda: topk(return_scores=True, out=ks.Selection(int_zeros(2, 4))),
    "out.slots shares memory with out.positions": lambda: topk(
        page_table=int_zeros(2, 9), out=ks.Selection(*[int_zeros(2, 4)] * 2)
    ),
    "lengths has shape [1]; it takes [2]": lambda: ks.Batch(int_zeros(2, 1), ints(3)),
    "query_starts has shape [2]; it takes [3]": lambda: ks.Batch(int_zeros(2, 1), ints(3, 3), ints(0, 1)),
    "compression is 0": lambda: ks.Batch(int_zeros(2, 1), ints(3, 3), compression=0),
    "q has 2 rows, which do not divide among 3 requests": lambda: select(
        batch=ks.Batch(int_zeros(3, 1), ints(1, 1, 1))
    ),
    "batch.visible has shape [1]; it takes [2]": lambda: select(
        batch=ks.Batch(int_zeros(1, 1), ints(3), visible=ints(1))
    ),
    "page size) is 4194368": lambda: select(batch=ks.Batch(int_zeros(1, 65537), ints(3))),
    "q has shape [2, 4, 64]; it takes [rows, heads, 128]": lambda: select(q=zeros(2, 4, 64, dtype=FP8)),
    "q has dtype float8_e4m3fn; it takes bfloat16": lambda: select(cache=ks.IndexCache.empty(2, dtype=torch.bfloat16)),
    "weights has shape [2, 5]; it takes [2, 4]": lambda: select(weights=zeros(2, 5)),
    "cache is a Tensor; it takes a keysieve IndexCache": lambda: select(cache=zeros(2, 64, 128)),
    "scratch_bytes is 100; a capacity of 64 keys takes at least": lambda: select(scratch_bytes=100),
    "buffer has 130 bytes a token; it takes 132 or 68": lambda: ks.IndexCache(zeros(1, 4, 1, 130, dtype=torch.uint8)),
    "pages that are each contiguous": lambda: ks.IndexCache(zeros(1, 4, 1, 140, dtype=torch.uint8)[..., :132]),
    "page stride of 133 bytes": lambda: ks.IndexCache(zeros(2, 1, 1, 133, dtype=torch.uint8)[..., :132]),
    "buffer starts 1 bytes into its storage": lambda: ks.IndexCache(zeros(1, 1, 1, 133, dtype=torch.uint8)[..., 1:]),
    "only a float8_e4m3fn buffer takes a per-tensor scale": lambda: ks.IndexCache.empty(1, scale=2.0),
    "buffer has keys of 500 dims; it takes 576 or 512": lambda: ks.LatentCache(zeros(1, 4, 500, dtype=torch.bfloat16)),
    "buffer has 0 pages of 4": lambda: ks.LatentCache(zeros(0, 4, 512, dtype=torch.bfloat16)),
    "width is 600": lambda: ks.LatentCache.empty(1, 4, 600),
    "v has shape [1, 4, 3, 8]; it takes [1, 4, 2, dim]": lambda: ks.KVCache(
        zeros(1, 4, 2, 8).half(), zeros(1, 4, 3, 8).half()
    ),
    "dim is 512; it takes 1 to 256": lambda: ks.KVCache.empty(1, 4, 1, 512),
    "keys has shape [2, 512]; it takes [2, 576]": lambda: ks.LatentCache.empty(1).write(ints(0, 1), zeros(2, 512)),
    "q, for the cache, has dtype float16; it takes bfloat16": lambda: attend(q=zeros(2, 3, 576).half()),
    "q has 3 heads; it takes a multiple of the cache's 2 KV heads": lambda: attend(
        q=zeros(2, 3, 8).bfloat16(), cache=ks.KVCache.empty(1, 4, 2, 8)
    ),
    "slots has shape [3, 4]; it takes [2, k]": lambda: attend(slots=int_zeros(3, 4)),
    "scale is nan; it takes a finite number": lambda: attend(scale=float("nan")),
    "sinks has shape [2]; it takes [3]": lambda: attend(sinks=zeros(2)),
    "num_splits is 0; it takes at least 1": lambda: attend(num_splits=0),
    "extra is a LatentCache; it takes a pair": lambda: attend(extra=ks.LatentCache.empty(1)),
    "extra's cache has (KV heads, key dim, value dim) (1, 512, 512)": lambda: attend(
        extra=(ks.LatentCache.empty(1, 2, 584), int_zeros(2, 4))
    ),
    "out.lse has dtype bfloat16": lambda: attend(out=ks.AttentionState(zeros(2, 3, 512), zeros(2, 3).bfloat16())),
    "reduce is 'mean'; it takes 'max' or 'lse'": lambda: select_blocks(reduce="mean"),
    "scale is -1.0; it takes a finite number above 1.17549e-38": lambda: select_blocks(scale=-1.0),
    "scale is 1e-50": lambda: select_blocks(scale=1e-50),
    "scale is 1e+39": lambda: attend(scale=1e39),
    "k_scale is 1e-50": lambda: ks.KVCache.empty(1, 4, 1, 8, dtype=FP8, k_scale=1e-50),
    "v_scale is 1e+300": lambda: ks.KVCache.empty(1, 4, 1, 8, dtype=FP8, v_scale=1e300),
    "scale is 1e-39": lambda: ks.IndexCache.empty(1, dtype=FP8, scale=1e-39),
    "scale × cache.scale is": lambda: select_blocks(cache=ks.IndexCache.empty(2, dtype=FP8, scale=1e30), scale=1e30),
    "scale × the cache's key scale is": lambda: attend_pages(
        cache=ks.KVCache.empty(1, 4, 2, 8, dtype=FP8, k_scale=1e30), scale=1e30
    ),
    "block_size is 0; it takes 1 to 65536": lambda: select_blocks(block_size=0),
    "first + local is 5; the forced blocks count within k": lambda: select_blocks(first=4),
    "local is -1; it takes at least 0": lambda: select_blocks(local=-1),
    "num_splits is -2": lambda: select_blocks(num_splits=-2),
    "out has shape [4, 2, 4]; it takes [2, 4, 4]": lambda: select_blocks(out=int_zeros(4, 2, 4)),
    "scratch_bytes is 9; a capacity of 64 keys": lambda: select_blocks(scratch_bytes=9),
    "cache is a IndexCache; it takes a keysieve LatentCache or": lambda: attend_pages(cache=ks.IndexCache.empty(1)),
    "tail is 'last'; it takes None, 'unfinished' or 'own'": lambda: attend_pages(blocks=int_zeros(2, 3), tail="last"),
    "window is 0; it takes at least 1": lambda: attend_pages(window=0),
    "batch is a Tensor; it takes a keysieve Batch": lambda: attend_pages(batch=int_zeros(2, 1)),
    "blocks has shape [2, 4, 3]; it takes [2, 2, k]": lambda: attend_pages(blocks=int_zeros(2, 4, 3)),
    "blocks is a NoneType; it takes a tensor": lambda: attend_pages(blocks=None),
    "block_size is a float": lambda: attend_pages(blocks=int_zeros(2, 2, 3), block_size=2.0),
    "lses has shape [2, 1, 4]; it takes [2, 1, 3]": lambda: ks.merge_states(zeros(2, 1, 3, 8), zeros(2, 1, 4)),
    "base is 1; it takes a finite number above 1": lambda: ks.merge_states(zeros(2, 1, 3, 8), zeros(2, 1, 3), base=1),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_the_error_names_the_cause(message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        REFUSALS[message]()


def test_an_output_that_overlaps_an_input_is_refused_unwritten(device):
    scores, q, outs = torch.randn(2, 9), torch.randn(2, 3, 576).bfloat16(), torch.randn(2, 1, 3, 8)
    table, short = torch.ones(2, 4, dtype=torch.int32), q[:, :2, :8]
    pages = ks.KVCache(*torch.randn(2, 1, 4, 2, 8).bfloat16())
    calls = [
        (table, lambda: select_blocks(batch=ks.Batch(table, ints(3, 3)), k=1, out=table[..., None])),
        (short, lambda: attend_pages(q=short, out=ks.AttentionState(short, zeros(2, 2)))),
        (pages.k, lambda: pages.write(ints(0, 1), pages.k[0, 1:3], pages.k[0, 2:].clone())),
        (pages.v, lambda: pages.write(ints(0, 1), pages.v[0, 1:3], pages.k[0, 2:].clone())),
        (scores, lambda: topk(scores, out=ks.Selection(scores=scores[:, 5:]))),
        (q, lambda: attend(q=q, out=ks.AttentionState(q[..., :512], zeros(2, 3)))),
        (outs, lambda: ks.merge_states(outs, zeros(2, 1, 3), out=ks.AttentionState(outs[1], zeros(1, 3)))),
    ]
    for tensor, call in calls:
        before = tensor.clone()
        with pytest.raises(ValueError, match="shares memory with"):
            call()
        assert torch.equal(tensor, before)


def test_a_refused_kv_write_writes_neither_half():
    cache = ks.KVCache.empty(1, 4, 2, 8)
    with pytest.raises(ValueError, match="v has shape"):
        cache.write(ints(0), torch.ones(1, 2, 8), torch.ones(1, 2, 9))
    assert not cache.k.any()
