"""The benchmark cases check their results, on shapes small enough for any device."""

import pytest
import torch

import keysieve as ks
from benchmarks import (
    adapters,
    attention,
    blocks,
    dense_model,
    gqa,
    indexer,
    models,
    presets,
    queries,
    timing,
    training,
)
from benchmarks.serving.engine import layer_microseconds
from keysieve.runtime.operation import OPERATIONS, forget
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


@pytest.mark.parametrize(
    ("make", "operation"),
    [
        (lambda: adapters.ragged_topk(2, 3000), "peers_topk"),
        (lambda: adapters.paged_logits(2, 128), "index_scores"),
        (lambda: adapters.contiguous_logits(2, 60, 3), "span_scores"),
        (lambda: adapters.decode(1, 656, heads=2), "sparse_attention_flash_mla"),
        (lambda: adapters.decode(1, 584, heads=2), "sparse_attention_flash_mla"),
        (lambda: adapters.prefill(2, True, heads=2), "sparse_attention_flash_mla"),
        (lambda: presets.scoring_case("mxfp4_index", 32, 128, 2, 640), "index_scores"),
        (lambda: queries.case(2), "prepare_queries"),
        (lambda: indexer.prompt_case(128, None, step=64, k=8), "select_tokens"),
    ],
)
def test_so_does_an_adapters_case(real_device, monkeypatch, make, operation):
    case, right = make(), OPERATIONS[operation].run
    case.check()
    monkeypatch.setattr(OPERATIONS[operation], "run", lambda q, *rest: right((-q.float()).to(q.dtype), *rest))
    forget()  # the shortcut
    with pytest.raises(AssertionError, match="wrong result"):
        case.check()


@pytest.mark.parametrize("model", presets.MODELS)
def test_so_does_a_newer_models_layer(real_device, model):
    case = presets.layer_case(model, 1, 2, 2501)
    case.check()
    (step,) = case.calls[0].__defaults__
    step.state.out.neg_()
    with pytest.raises(AssertionError, match="wrong result"):
        case.check()


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (training.latent_case, (12, 2, 5)),
        (training.block_case, (128,)),
        (training.dense_case, (128,)),
        (training.loss_case, (12, 2, 5)),
        (training.block_loss_case, (128,)),
        (training.frozen_case, (12, 2, "fp8_v32", 5)),
        (training.loss_case, (12, 2, None)),
        (training.loss_case, (20, 4, None, 2, 3)),
    ],
)
def test_so_does_a_backward_pass(real_device, monkeypatch, make, sizes):
    case = make(*sizes)
    case.calls[0]()
    case.check()
    right = training._backward

    def spoiled(*arguments):
        *others, of_keys = right(*arguments)[0]()
        return [lambda: (*others, 1.05 * of_keys)]

    monkeypatch.setattr(training, "_backward", spoiled)
    with pytest.raises(AssertionError, match="wrong result"):
        case.check()


def test_drifting_rows_choose_as_many_distinct_keys_as_they_should():
    slots = attention.drifting_picks(8, 32768, 2048, 683)
    assert {len(line.unique()) for line in slots} == {2048}
    assert [len(four.unique()) for four in slots.view(2, -1)] == [pytest.approx(4096, rel=0.02)] * 2


def test_neighbours_of_a_kv_cache_choose_as_many_as_they_should(monkeypatch):
    monkeypatch.setattr(gqa, "TOKEN_ROWS", 4 * gqa.NEIGHBOURS)
    unions = [len(group.unique()) for group in gqa.token_picks(4).view(4, -1)]
    assert unions == [pytest.approx(4 * gqa.TOKEN_K, rel=0.02)] * 4


@pytest.mark.parametrize("side", ["keysieve", "stock_eager"])
def test_a_dense_models_token_is_timed_after_its_whole_prompt(monkeypatch, side):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 50, "head_dim": 8}
    model, widths = dense_model.build("cpu", num_attention_heads=2, num_key_value_heads=1, **sizes), []
    monkeypatch.setattr(dense_model, "TIMED_TOKENS", 3)
    model.model.embed_tokens.register_forward_hook(lambda _, ids, __: widths.append(ids[0].shape[1]))
    with torch.no_grad():
        assert dense_model.token_ms(model, side, 2, 40) > 0
    assert widths == [40] * (side == "keysieve") + [1] * (dense_model.WARM_TOKENS + 3)


def test_a_check_that_compared_nothing_fails():
    with pytest.raises(AssertionError, match="nothing was compared"):
        timing.require_within_limits(Outcome(""))


@pytest.mark.parametrize(("fits", "limit", "wanted"), [(9500, 131072, 9216), (10**9, 5000, 5000), (100, 5000, 0)])
def test_the_search_for_the_longest_context(monkeypatch, fits, limit, wanted):
    monkeypatch.setattr(models, "prefill", lambda _, tokens: tokens <= fits)
    assert models.longest(None, limit) == wanted


def test_a_layers_time_leaves_out_the_gaps_between_steps():
    steps = [
        [(start, "embed")]
        + [(start + 5 + 10 * layer + at, name) for layer in range(3) for at, name in enumerate("aba")]
        for start in (0, 1000, 5000)
    ]
    assert layer_microseconds([kernel for step in steps for kernel in step], 3, 3) == 10
    with pytest.raises(ValueError, match="no kernel ran once in each of 4 layers"):
        layer_microseconds(steps[0], 4, 1)
