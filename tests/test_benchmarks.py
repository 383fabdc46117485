"""The benchmark cases check their results, on shapes small enough for any device."""

import pytest

import keysieve as ks
from benchmarks import blocks, gqa, models, timing
from keysieve.testing.outcome import Outcome

CASES = {
    "select_blocks": [lambda: blocks.prefill_case(2200, 5), lambda: blocks.decode_case(2, 2304)],
    "block_attention": [lambda: gqa.block_decode_case(2, 2304), lambda: gqa.block_prefill_case(2304, 5)],
    "paged_attention": [lambda: gqa.dense_case(2, 256)],
}


@pytest.mark.parametrize("operation", CASES)
def test_a_case_passes_a_right_result_and_refuses_a_wrong_one(real_device, monkeypatch, operation):
    for module in (blocks, gqa):
        monkeypatch.setattr(module, "rotation", lambda _: range(1))
    cases, right = [make() for make in CASES[operation]], getattr(ks, operation)
    for case in cases:
        case.check()

    def wrong(q, *arguments, **options):
        return right(-q, *arguments, **options)

    monkeypatch.setattr(ks, operation, wrong)
    for case in cases:
        with pytest.raises(AssertionError, match="wrong result"):
            case.check()


def test_a_check_that_compared_nothing_fails():
    with pytest.raises(AssertionError, match="nothing was compared"):
        timing.require_within_limits(Outcome(""))


@pytest.mark.parametrize(("fits", "limit", "wanted"), [(9500, 131072, 9216), (10**9, 5000, 5000), (100, 5000, 0)])
def test_the_search_for_the_longest_context(monkeypatch, fits, limit, wanted):
    monkeypatch.setattr(models, "prefill", lambda _, tokens: tokens <= fits)
    assert models.longest(None, limit) == wanted
