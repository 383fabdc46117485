"""A repeated call skips the adapter's own code, and must still do all that the first did."""

import pytest
import torch

import keysieve as ks
from keysieve.compat import deep_gemm, flash_mla, sglang
from keysieve.runtime.operation import Operation, forget
from tests.compat import problems
from tests.helpers import ints, same_bits


def paged_logits():
    arguments, longest = problems.paged_logits(pages=3)
    return deep_gemm.fp8_paged_mqa_logits(*arguments, None, longest + 100, True)


def topk():
    out, offsets = torch.empty(2, 5, dtype=torch.int32), torch.randint(99, (2,), dtype=torch.int32)
    sglang.topk_transform_ragged_v2(torch.randn(2, 40), ints(40, 3), out_offsets=offsets, out_indices=out)
    return out


def decode(**more):
    options = problems.decode_options(656, heads=8)
    return flash_mla.flash_mla_with_kvcache(tile_scheduler_metadata={}, **options | more)


CALLS = {
    "paged logits": paged_logits,
    "ragged logits": lambda: deep_gemm.fp8_mqa_logits(*problems.ragged_logits()),
    "decode": decode,
    "decode into out": lambda: decode(out=torch.empty(3, 2, 8, 512, dtype=torch.bfloat16)),
    "prefill": lambda: flash_mla.flash_mla_sparse_fwd(**problems.prefill_options(True, heads=8)),
    "topk": topk,
}


def results_of(call, seed):
    torch.manual_seed(seed)
    results = call()
    return results if isinstance(results, tuple) else (results,)


def assert_same(got, wanted):
    for a, b in zip(got, wanted, strict=True):
        assert (a.shape, a.stride()) == (b.shape, b.stride())
        assert same_bits(a, b)


@pytest.fixture
def operations(monkeypatch):
    """The names of those that took the long way."""
    names, run = [], Operation.run

    def noted(self, *arguments):
        names.extend([self.name] * ("write" not in self.name))
        run(self, *arguments)

    monkeypatch.setattr(Operation, "run", noted)
    return names


@pytest.mark.parametrize("name", CALLS)
def test_new_tensors_of_a_known_layout_get_their_own_results(tuned, operations, name):
    first, second = results_of(CALLS[name], 1), results_of(CALLS[name], 2)
    assert len(operations) == 1
    assert not same_bits(first[0], second[0])
    forget()
    assert_same(second, results_of(CALLS[name], 2))
    assert len(operations) == 2


def test_one_tensor_in_two_places_teaches_nothing(tuned):
    scores, out, both = torch.arange(8.0)[None], torch.empty(1, 2, dtype=torch.int32), ints(4)
    for lengths, offsets, wanted in ((both, both, [6, 7]), (ints(3), ints(10), [11, 12])):
        sglang.topk_transform_ragged_v2(scores, lengths, out_offsets=offsets, out_indices=out)
        assert out.tolist() == [wanted]


def test_an_operand_that_the_adapter_computes_is_computed_again(tuned):
    (q, buffer, weights, seen, table), longest = problems.paged_logits(pages=3)
    for lengths in (seen, seen - 70):
        by_row, by_request = (
            deep_gemm.fp8_paged_mqa_logits(q, buffer, weights, given, table, None, longest, True)
            for given in (lengths, lengths[:, -1])
        )
        assert same_bits(by_row, by_request)


def test_an_overlap_is_still_refused(tuned):
    memory, scores = ints(8, 0, 0, 0), torch.arange(8.0)[None]
    sglang.topk_transform_ragged_v2(scores, ints(8), out_offsets=ints(0), out_indices=ints(0, 0)[None])
    with pytest.raises(ValueError, match="out_indices shares memory with seq_lens"):
        sglang.topk_transform_ragged_v2(scores, memory[:1], out_offsets=ints(0), out_indices=memory[None, :2])
    assert memory.tolist() == [8, 0, 0, 0]


def test_an_option_of_another_type_is_still_refused(tuned):
    decode()
    with pytest.raises(ValueError, match="causal is True"):
        decode(causal=True)
    with pytest.raises(TypeError, match="enable_batch_invariant"):
        decode(enable_batch_invariant="yes")


def test_a_changed_setting_is_planned_anew(tuned, operations):
    topk()
    ks.leave_sms_free(8)
    topk()
    ks.leave_sms_free(0)
    topk()
    assert len(operations) == 2
