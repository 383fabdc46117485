"""A drop-in keeps the guards of the operations beneath it, and takes its peer's names."""

import math

import pytest
import torch

from keysieve.compat import deep_gemm, flash_mla, flashinfer, sglang, vllm
from tests.calls import ARGUMENTS
from tests.compat import problems
from tests.helpers import ints, same_bits


def ramp_slots(table, length, **options):
    scores = torch.arange(20.0)[None]
    return flashinfer.top_k_page_table_transform(scores, table[None], ints(length), 3, **options)[0].tolist()


def test_row_starts_keep_the_tables_guards(real_device):
    table = ints(*range(100, 106))
    assert ramp_slots(table, 10) == [103, 104, 105]
    assert ramp_slots(table, 3, row_starts=ints(4)) == [104, 105, -1]
    assert ramp_slots(table, 10, row_starts=ints(4)) == [-1, -1, -1]
    assert ramp_slots(table, 2, row_starts=ints(4)) == [104, 105, -1]
    assert ramp_slots(table, 2, row_starts=ints(-4)) == [100, 101, -1]
    assert ramp_slots(table, 5, page_table_row_starts=ints(3), page_size=2) == [208, 209, 210]
    assert ramp_slots(table, 5, page_table_row_starts=ints(4), page_size=2) == [210, 211, -1]
    assert ramp_slots(table, 3, row_starts=ints(1), row_to_batch=ints(1)) == [-1, -1, -1]
    assert ramp_slots(table[:0], 3, row_starts=ints(1)) == [-1, -1, -1]
    assert ramp_slots(ints(7, -5, 2**30, 9), 6, page_table_row_starts=ints(1), page_size=2) == [-1, 18, 19]


@pytest.mark.parametrize("decode", [False, True])
def test_the_devices_lengths_decide_which_blocks_are_seen(real_device, decode):
    options = problems.minimax_options(128, decode)
    select = sglang.flash_decode_with_topk_idx if decode else sglang.flash_prefill_with_topk_index
    stale = select(**options | {"max_seqlen" if decode else "max_seqlen_k": 512})[1]
    assert torch.equal(stale, select(**options)[1])
    assert stale.max() == 7


def test_a_short_max_context_len_only_cuts_the_logits(real_device):
    (q, buffer, weights, seen, table), longest = problems.paged_logits(each=2)
    whole, cut = (
        deep_gemm.fp8_paged_mqa_logits(q, buffer, weights, seen[:, -1], table, None, width, clean_logits=True)
        for width in (longest, 128)
    )
    assert same_bits(cut, whole[:, :128])


OUTPUTS = {"out", "output", "raw_topk_indices", "out_indices", "out_page_indices", "out_raw_indices"}
WRITERS = [
    function
    for function, make in ARGUMENTS.items()
    if ".compat." in function.__module__ and OUTPUTS & set(make()) and function is not sglang.plan_topk_v2
]


@pytest.mark.parametrize("function", WRITERS, ids=lambda function: function.__name__)
def test_an_output_over_any_other_tensor_is_refused_unwritten(real_device, function):
    good = ARGUMENTS[function]()
    tensors = [name for name, value in good.items() if isinstance(value, torch.Tensor)]
    for output, other in ((output, other) for output in OUTPUTS & set(good) for other in tensors if other != output):
        memory = torch.zeros(max(good[output].nbytes, good[other].nbytes), dtype=torch.uint8)
        views = {
            name: memory[: good[name].nbytes].view(good[name].dtype).view(good[name].shape) for name in (output, other)
        }
        views[other].copy_(good[other])
        before = memory.clone()
        with pytest.raises(ValueError, match=rf"({output} shares memory with {other}|{other} .* with {output});"):
            function(**good | views)
        assert torch.equal(memory, before)


SPELLINGS = {
    deep_gemm.fp8_fp4_mqa_logits: {"cu_seqlen_ks": "cu_seq_len_k_start", "cu_seqlen_ke": "cu_seq_len_k_end"},
    deep_gemm.fp8_fp4_paged_mqa_logits: {
        "block_tables": "block_table",
        "schedule_metadata": "schedule_meta",
        "max_model_len": "max_context_len",
    },
    vllm.top_k_per_row_prefill: {"cu_seqlen_ks": "rowStarts", "cu_seqlen_ke": "rowEnds", "num_rows": "numRows"},
    vllm.top_k_per_row_decode: {"raw_topk_indices": "indices", "topk_tokens": "topK"},
}


@pytest.mark.parametrize("function", SPELLINGS, ids=lambda function: function.__name__)
def test_both_sets_of_keywords_work(function):
    results = []
    for names in ({}, SPELLINGS[function]):
        torch.manual_seed(0)
        arguments = ARGUMENTS[function]()
        result = function(**{names.get(name, name): value for name, value in arguments.items()})
        results.append(arguments["raw_topk_indices"] if result is None else result[:, :99])
    assert same_bits(*results)
    ours, theirs = next(iter(names.items()))
    with pytest.raises(TypeError, match=f"{theirs} and {ours} are one argument"):
        function(**arguments, **{theirs: arguments[ours]})


def test_the_helpers_that_callers_import():
    scores, lengths = torch.tensor([[2.0, 2.0]]), ints(2)
    assert flashinfer.top_k(scores, 1, tie_break=flashinfer.TopKTieBreak.SMALL)[1].tolist() == [[0]]
    with pytest.raises(ValueError, match="tie_break"):
        flashinfer.top_k(scores, 1, tie_break=flashinfer.TopKTieBreak.LARGE)
    count = deep_gemm.get_num_sms()
    assert deep_gemm.get_paged_mqa_logits_metadata(lengths, block_kv=64, num_sms=count).shape == (count + 1, 2)
    assert flash_mla.get_mla_metadata(lengths, 1, 1) == (None, None)


@pytest.mark.parametrize("lengths", [[5, 1], [[5], [1]], [[4, 5], [0, 1]]])
def test_vllms_decode_counts_draft_rows_back_from_the_last(real_device, lengths):
    scores, out = torch.arange(6.0).repeat(5, 1), torch.full((5, 2), -77, dtype=torch.int32)
    vllm.top_k_per_row_decode(scores, 2, torch.tensor(lengths, dtype=torch.int32), out, 4, 6, 1, 2)
    assert out.tolist() == [[2, 3], [3, 4], [-1, -1], [0, -1], [-77, -77]]


def test_nan_ranks_last_where_vllm_ranks_it_first(real_device):
    scores, out = torch.tensor([[math.nan, 0.0, math.inf]]), torch.empty(1, 2, dtype=torch.int32)
    vllm.persistent_topk(scores, ints(3), out, None, 2, 3)
    assert out.tolist() == [[1, 2]]
