"""How vLLM's metadata is read, in states that only a GPU reaches, and in other releases. These need no engine."""

from types import SimpleNamespace

import pytest
import torch

from keysieve.integrations.engines.check import span_of
from keysieve.integrations.engines.plugin import EnginesTurn
from keysieve.integrations.engines.vllm import compressed, latent, step
from keysieve.integrations.engines.vllm.families import family_of
from keysieve.integrations.engines.vllm.step import Selected, Step
from tests.helpers import ints


def test_stale_slots_beyond_a_rows_length_are_dropped():
    listed = torch.tensor([[4, 5, 90, 91], [70, 71, 72, 73]], dtype=torch.int32)[:, None]
    metadata = SimpleNamespace(c128a_global_decode_topk_indices=listed, c128a_decode_topk_lens=ints(2, 0))
    assert compressed._all_visible(metadata, None, slice(0, 2), True, 2).tolist() == [[4, 5, -1, -1], [-1] * 4]


def test_every_width_of_list_up_to_the_models_length_is_rehearsed():
    assert compressed._list_widths(SimpleNamespace(compress_ratio=128, max_model_len=80_000)) == {128, 256, 512, 640}


def test_slots_are_taken_only_from_the_layers_own_indexer_and_for_the_same_pages():
    step, table, slots = Step(), ints(3, 1)[None], ints(192)[None]
    step.selected = Selected("own", table, 64, slots)
    own, other = (SimpleNamespace(k_cache=SimpleNamespace(prefix=name)) for name in ("own", "other"))
    assert step.slots_from(own, table[:1], 64) is slots
    for arguments in ((other, table, 64), (None, table, 64), (own, table.clone(), 64), (own, table, 128)):
        assert step.slots_from(*arguments) is None


def test_a_selection_that_the_indexer_has_deferred_is_left_to_the_engine(monkeypatch):
    """GLM-5.3-Flash's, from vLLM 0.36 on. The engine's buffer then holds an earlier step's."""
    monkeypatch.setattr(step, "current", lambda: (None, Step()))
    impl = SimpleNamespace(index_group_index=0, use_index_group_remap=lambda: True)
    with pytest.raises(EnginesTurn, match="leaves the lists to its own back end"):
        latent.forward_mqa(impl, torch.zeros(1, 8, 512), None, SimpleNamespace(topk_start=0), None)


@pytest.mark.parametrize(("stage", "name"), [("indexer", ":should_skip_indexer_scoring"), ("attention", ".topk_start")])
def test_names_that_earlier_releases_lack_are_looked_for_at_start_up(stage, name):
    hooks = [
        hook
        for hook in family_of(SimpleNamespace(model_type="deepseek_v32", index_topk=8)).hooks
        if hook.stage == stage
    ]
    assert [any(needed.endswith(name) for needed in hook.needs) for hook in hooks] == [True] * max(1, len(hooks))


@pytest.mark.parametrize(
    ("config", "span"),
    [
        ({"model_type": "deepseek_v32", "index_topk": 2048}, 2048),
        ({"model_type": "deepseek_v4", "index_topk": 512}, 2048),
        ({"model_type": "minimax_m3_vl_text", "index_topk_blocks": 16, "index_block_size": 128}, 2048),
        ({"model_type": "qwen4_exp_text", "indexer_budget": 2048}, 2048),
        ({"model_type": "deepseek_v41", "index_topk": 512, "compress_ratios": [0, 2, 1]}, 1024),
        (
            {"model_type": "deepseek_v41", "index_topk": 512, "compress_ratios": [0, 2, 1]}
            | {"candidate_source_layer_id": 2, "candidate_topk_blocks": 2048, "candidate_block_size": 8},
            16384,
        ),
    ],
)
def test_the_check_knows_where_each_family_starts_to_choose(config, span):
    assert span_of(SimpleNamespace(**config)) == span
