"""Each adapter against its peer's documented behaviour, worked out here in plain PyTorch."""

import math

import pytest
import torch

import keysieve as ks
from keysieve import reference
from keysieve.compat import deep_gemm, flash_mla, flashinfer, sglang, vllm
from tests.compat import problems
from tests.helpers import FP8, filled, ints, relative_error, write_anywhere

SCORES = [[1.0, 9.0, 3.0, 7.0, 5.0, 8.0], [4.0, 2.0, 6.0, 0.0, 9.0, 9.0]]


def poisoned(k=3):
    return torch.full((2, k), -77, dtype=torch.int32)


def scored(q, weights, keys):
    return (torch.einsum("hd,td->ht", q.float(), keys).relu() * weights[:, None]).sum(0)


@pytest.mark.parametrize("lengths", ["for each row", "for each request", "one row"])
def test_paged_logits(real_device, lengths):
    (q, buffer, weights, seen, table), longest = problems.paged_logits(1 if lengths == "one row" else 2)
    arguments = (buffer, weights, seen[:, -1] if lengths == "for each request" else seen, table)
    plan = deep_gemm.get_paged_mqa_logits_metadata(seen, 64, 132)
    cleaned = deep_gemm.fp8_paged_mqa_logits(q, *arguments, plan, longest + 9, clean_logits=True)
    got = deep_gemm.fp8_fp4_paged_mqa_logits((q, None), *arguments, plan, max_model_len=longest)
    assert (plan.shape, got.shape, cleaned.shape) == ((133, 2), (seen.numel(), longest), (seen.numel(), longest + 9))
    for row, count in enumerate(seen.flatten().tolist()):
        slots = (table[row // q.shape[1], :, None] * 64 + torch.arange(64)).flatten()[:count]
        wanted = scored(q.flatten(0, 1)[row], weights[row], ks.IndexCache(buffer).read(slots))
        assert relative_error(got[row, :count], wanted) < 2**-11
        assert cleaned[row].tolist() == got[row, :count].tolist() + [-math.inf] * (longest + 9 - count)


@pytest.mark.parametrize(("heads", "rows"), [(32, 4), (64, 11), (5, 3)])
def test_contiguous_logits(device, heads, rows):
    """Spans start and end within tiles, and the keys end within one. Some are empty, too long or out of bounds."""
    q, weights = torch.randn(rows, heads, 128).to(FP8), torch.randn(rows, heads)
    keys, scales = torch.randn(330, 128).to(FP8), torch.rand(330) + 0.5
    spans = [(200, 330), (70, 129), (-4, 2), (129, 999), (90, 90), (300, 10), *((64, 128 + n) for n in range(5))][:rows]
    arguments = (keys, scales), weights, *ints(*sum(spans, ())).view(-1, 2).T.contiguous()
    in_place, cleaned = (deep_gemm.fp8_mqa_logits(q, *arguments, max_seqlen_k=width) for width in (0, 150))
    from_zero = deep_gemm.fp8_fp4_mqa_logits((q, None), *arguments, 150)
    assert (in_place.shape, from_zero.shape) == ((rows, 330), (rows, 150))
    for row, span in enumerate(spans):
        seen = [key for key in range(330) if span[0] <= key < span[1]]
        got, first = in_place[row, seen], in_place[row, seen[:150]].tolist()
        assert (
            not seen
            or relative_error(got, scored(q[row], weights[row], keys.float()[seen] * scales[seen, None])) < 2**-11
        )
        assert (in_place[row] != -math.inf).nonzero().flatten().tolist() == seen
        assert from_zero[row, : len(first)].tolist() == first
        assert cleaned[row].tolist() == first + [-math.inf] * (150 - len(first))


def test_contiguous_logits_of_many_requests(real_device):
    rows, each = torch.arange(600 if real_device != "reference" else 30), 13
    q, weights = torch.randn(len(rows), 64, 128).bfloat16(), torch.randn(len(rows), 64).half()
    keys, scales = torch.randn(50_001, 128).to(FP8), torch.rand(2 * 50_001)[::2]
    starts = rows // each * 1003
    ends = starts + 990 + rows % each
    got = deep_gemm.fp8_mqa_logits(q, (keys, scales), weights, starts, ends)
    for row, (codes, folded) in enumerate(zip(*ks.quantize_index_queries(q, weights), strict=True)):
        some = slice(starts[row], ends[row])
        assert relative_error(got[row, some], scored(codes, folded, keys[some].float() * scales[some, None])) < 2**-11
    assert torch.equal(got.isfinite().sum(1), ends - starts)


def attended(q, keys, scale, sink):
    """FlashMLA's output, largest logit and lse for one row."""
    logits = q.double() @ keys.double().T * scale
    if not len(keys):
        return torch.zeros(len(q), 512), torch.full((len(q),), -math.inf), torch.full((len(q),), math.inf)
    lse, out = logits.logsumexp(1), logits.softmax(1) @ keys.double()[:, :512]
    return out if sink is None else out * torch.sigmoid(lse - sink)[:, None], logits.amax(1), lse


def assert_near(got, wanted):
    torch.testing.assert_close(got.double(), wanted.double(), rtol=6e-3, atol=6e-3)


@pytest.mark.parametrize("width", [656, 584])
def test_flashmla_decode(device, width):
    options, out = problems.decode_options(width, heads=5), torch.empty(3, 2, 5, 512).bfloat16()
    got, lse = flash_mla.flash_mla_with_kvcache(
        tile_scheduler_metadata=flash_mla.get_mla_metadata()[0], out=out, **options
    )
    assert (got.data_ptr(), lse.shape) == (out.data_ptr(), (3, 5, 2))
    sources = [
        ("k_cache", "indices", "topk_length"),
        ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"),
    ]
    for request in range(3):
        for row in range(2):
            keys = []
            for cache, indices, length in sources[: 1 + (width == 584)]:
                slots = options[indices][request, row, : options.get(length, [128] * 3)[request]]
                keys.append(ks.LatentCache(options[cache]).read(slots[slots >= 0]))
            q = options["q"][request, row]
            wanted = attended(q, torch.cat(keys), q.shape[1] ** -0.5, options.get("attn_sink"))
            assert_near(got[request, row], wanted[0])
            assert_near(lse[request, :, row], wanted[2])


@pytest.mark.parametrize("with_sink", [False, True])
def test_flashmla_prefill(device, with_sink):
    options = problems.prefill_options(with_sink, heads=5)
    got = flash_mla.flash_mla_sparse_fwd(**options)
    for row in range(3):
        slots = options["indices"][row, 0, : options.get("topk_length", [128] * 3)[row]]
        keys = options["kv"][slots[(slots >= 0) & (slots < 300)], 0]
        for ours, wanted in zip(got, attended(options["q"][row], keys, 0.05, options.get("attn_sink")), strict=True):
            assert_near(ours[row], wanted)
    assert flash_mla.flash_mla_sparse_fwd(**options, return_max_logits=False)[1] is None


def test_flashmlas_conventions_hold_however_a_long_list_is_split(device):
    """Without the largest logits the parts are merged by a second kernel, and with them inside a cluster."""
    q, kv, sink = torch.randn(2, 3, 576).bfloat16(), torch.randn(64, 1, 576).bfloat16(), 4 + torch.randn(3)
    indices, lengths = torch.randint(64, (2, 1, 640)), torch.tensor([600, -1])
    wanted = [attended(q[0], kv[indices[0, 0, :600], 0], 0.05, sink), attended(q[1], kv[:0, 0], 0.05, sink)]
    for tops in (False, True):
        got = flash_mla.flash_mla_sparse_fwd(q, kv, indices, 0.05, 512, sink, lengths, return_max_logits=tops)
        for part in (0, 1, 2) if tops else (0, 2):
            assert_near(got[part], torch.stack([one[part].double() for one in wanted]))


def test_flashinfers_top_k(real_device):
    scores, table = torch.tensor(SCORES), ints(*range(10, 26)).view(2, 8)
    values, indices = flashinfer.top_k(scores, 3, sorted=True)
    assert (values.tolist(), indices.tolist(), indices.dtype) == (
        [[9, 8, 7], [9, 9, 6]],
        [[1, 5, 3], [4, 5, 2]],
        torch.int64,
    )
    assert flashinfer.top_k(scores, 1, tie_break=1)[1].tolist() == [[1], [4]]
    ragged = flashinfer.top_k_ragged_transform(scores, ints(100, 200), ints(4, 2), 3, row_starts=ints(2, 1))
    assert ragged.tolist() == [[101, 102, 103], [200, 201, -1]]

    def slots(**options):
        return flashinfer.top_k_page_table_transform(scores, table, ints(4, 2), 3, **options).tolist()

    raw = poisoned()
    assert slots(page_size=2, row_to_batch=ints(1, 1), out_raw_indices=raw) == [[37, 38, 39], [36, 37, -1]]
    assert raw.tolist() == [[1, 2, 3], [0, 1, -1]]
    assert slots(row_starts=ints(2, 1)) == [[13, 14, 15], [19, 20, -1]]
    assert slots(row_starts=ints(2, 1), page_table_row_starts=ints(1, 0), page_size=2) == [[23, 24, 25], [36, 37, -1]]


def test_flashinfers_merges_are_in_base_2(real_device):
    v, s = torch.tensor([1.0, 5.0]).half().view(1, 2, 1, 1), torch.tensor([math.log2(3), 0.0]).view(1, 2, 1)
    for out, lse in (flashinfer.merge_states(v, s), flashinfer.merge_state(v[:, 0], s[:, 0], v[:, 1], s[:, 1])):
        assert (out.tolist(), out.dtype) == ([[[2.0]]], torch.float16)
        assert lse.item() == pytest.approx(2.0)


def test_vllms_top_k(real_device):
    scores = torch.tensor(SCORES)
    for select in (vllm.persistent_topk, vllm.cooperative_topk):
        select(scores, ints(6, 2)[None], out := poisoned(), None, 3, 6)
        assert out.tolist() == [[1, 3, 5], [0, 1, -1]]
    vllm.top_k_per_row_prefill(scores, ints(2, 0), ints(6, 6), out := poisoned(), 1, 6, 1, 3)
    assert out.tolist() == [[1, 2, 3], [-77] * 3]


def test_sglangs_top_k(device):
    scores, lengths, table = torch.tensor(SCORES), ints(4, 2), ints(7, 3, 5, 1).view(2, 2)
    sglang.topk_transform_paged_v2(
        scores, lengths, table, out := poisoned(), 2, sglang.plan_topk_v2(lengths), raw := poisoned()
    )
    assert (out.tolist(), raw.tolist()) == ([[15, 6, 7], [10, 11, -1]], [[1, 2, 3], [0, 1, -1]])
    sglang.topk_transform_paged_v2(scores, lengths, None, out, 2, None)
    assert torch.equal(out, raw)
    sglang.topk_transform_ragged_v2(scores, lengths, out_offsets=ints(2, 1), out_indices=out, row_starts=ints(2, 1))
    assert out.tolist() == [[3, 4, 5], [1, 2, -1]]
    sglang.topk_transform_packed_v2(scores, lengths, table, out, 2, row_starts=ints(2, 1), row_to_batch=ints(1, 0))
    assert out.tolist() == [[11, 2, 3], [14, 15, -1]]


@pytest.mark.parametrize("page_size", [1, 128])
@pytest.mark.parametrize("decode", [False, True])
def test_sglangs_block_indexer(real_device, page_size, decode):
    options = problems.minimax_options(page_size, decode)
    nothing, blocks, *_ = (sglang.flash_decode_with_topk_idx if decode else sglang.flash_prefill_with_topk_index)(
        **options
    )
    assert (nothing, blocks.shape, blocks.is_contiguous()) == (None, (2, len(options["q"]), 4), True)
    assert blocks[:, -1].tolist() == [[0, 1, -1, -1]] * 2
    keys = options["k_cache"][options["req_to_token"][2, 128:896], 0].float()
    best = (options["q"][0 if decode else 119].float() @ keys.T).view(2, 6, 128).amax(2).topk(
        2
    ).indices.sort().values + 1
    assert blocks[:, 0 if decode else 119].tolist() == [[0, *pair, 7] for pair in best.tolist()]


def test_options_that_are_not_served_are_named():
    (q, *paged), longest = problems.paged_logits()
    scores, decode, blocks = torch.tensor(SCORES), problems.decode_options(656, 1), problems.minimax_options(128, False)
    decode["tile_scheduler_metadata"] = None
    calls = {
        "q's scale": lambda: deep_gemm.fp8_fp4_paged_mqa_logits((q, q), *paged, None, longest),
        "logits_dtype": lambda: deep_gemm.fp8_fp4_paged_mqa_logits((q, None), *paged, None, longest, torch.bfloat16),
        "indices is None": lambda: flash_mla.flash_mla_with_kvcache(**decode | {"indices": None}),
        "causal": lambda: flash_mla.flash_mla_with_kvcache(**decode, causal=True),
        "528 bytes": lambda: flash_mla.flash_mla_with_kvcache(**decode | {"k_cache": torch.zeros(1, 1, 1, 528).byte()}),
        "d_v": lambda: flash_mla.flash_mla_sparse_fwd(**problems.prefill_options(False, 1), d_v=576),
        "tie_break": lambda: flashinfer.top_k(scores, 1, tie_break=2),
        "disable_index_value": lambda: sglang.flash_prefill_with_topk_index(**blocks | {"disable_index_value": False}),
        "block_size_q": lambda: sglang.flash_prefill_with_topk_index(**blocks | {"block_size_q": 2}),
        "stride0": lambda: vllm.top_k_per_row_prefill(scores, ints(0, 0), ints(6, 6), poisoned(), 2, 3, 1, 3),
    }
    for named, call in calls.items():
        with pytest.raises(ValueError, match=named):
            call()


def mxfp4(*shape):
    """Random values as DeepGEMM takes them, and as fp64."""
    cache = ks.IndexCache.empty(1, math.prod(shape), format="mxfp4_index")
    gains = torch.tensor([1, 30, 0.1, 4]).repeat_interleave(32)
    write_anywhere(cache, torch.arange(cache.page_size), torch.randn(cache.page_size, 128) * gains)
    codes, exponents = cache.buffer.flatten().split([64 * cache.page_size, 4 * cache.page_size])
    given = codes.view(torch.int8).view(*shape, 64), exponents.view(torch.int32).view(shape)
    return given, cache.read(torch.arange(cache.page_size)).double().view(*shape, 128), cache.buffer


def test_deep_gemms_logits_take_mxfp4(real_device):
    (q, q_values, _), (kv, keys, page), weights = mxfp4(2, 32), mxfp4(64), torch.rand(2, 32)
    wanted, ends = ((q_values @ keys.T).relu() * weights[..., None]).sum(1), ints(64, 64)
    spans = deep_gemm.fp8_fp4_mqa_logits(q, kv, weights, ends * 0, ends, 64)
    by_request = tuple(part[:, None] for part in q)
    paged = deep_gemm.fp8_fp4_paged_mqa_logits(by_request, page, weights, ends, ends[:, None] * 0, None, 64)
    assert max(relative_error(spans, wanted), relative_error(paged, wanted)) < 2**-11


def test_flash_mla_takes_528_bytes_only_by_their_name(real_device):
    cache, q = filled(ks.LatentCache.empty(2, 64, 528)), torch.randn(1, 1, 4, 512).bfloat16()
    slots = torch.randperm(128)[None, None, :70].int()
    arguments = (q, cache.buffer, None, None, 512, None, None, 0.05, False, True, slots)
    out, _ = flash_mla.flash_mla_with_kvcache(*arguments, kv_format="V32_NO_ROPE")
    assert relative_error(out[0], reference.sparse_attention(q[0], [(cache, slots[0])], 0.05).out) < 6e-3
    with pytest.raises(ks.Unsupported, match=r"k_cache has 528 bytes .* give kv_format='V32_NO_ROPE'"):
        flash_mla.flash_mla_with_kvcache(*arguments)
    with pytest.raises(ks.Unsupported, match="kv_format is 'V41'"):
        flash_mla.flash_mla_with_kvcache(*arguments, kv_format="V41")
