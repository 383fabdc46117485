"""Saved indexers."""

import copy
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from keysieve.integrations.transformers import load_indexers, record, save_indexers
from keysieve.integrations.transformers.dense.saved import FILE
from tests.integrations.transformers.models import prompts
from tests.integrations.transformers.test_dense import build, ours, with_indexers

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def folder(tmp_path):
    save_indexers(with_indexers("qwen3", (0,)), tmp_path / "new" / "folder")
    return tmp_path / "new" / "folder"


def test_they_come_back_as_they_were(folder):
    model, state = build("qwen3"), torch.get_rng_state()
    load_indexers(model, str(folder), prefill="sparse")
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(model(**prompts(30)).logits, ours("qwen3", (0,))(**prompts(30)).logits)
    assert [path.name for path in folder.iterdir()] == [FILE]


def test_by_default_a_prompt_is_dense(folder):
    assert torch.equal(
        load_indexers(build("qwen3"), folder)(**prompts(40)).logits, build("qwen3")(**prompts(40)).logits
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_base_may_have_another_dtype_or_vocabulary(folder, dtype):
    model = build("qwen3").to(dtype)
    model.resize_token_embeddings(300, mean_resizing=False)
    with record(load_indexers(model, folder)) as chosen:
        model(**prompts(20))
    assert chosen[1].shape == (1, 20, 8)


def test_those_that_peft_trained_are_saved_and_an_adapter_in_one_is_refused(tmp_path):
    adapted = peft.get_peft_model(
        ours("llama"), peft.LoraConfig(target_modules=["k_proj"], modules_to_save=["indexer"])
    )
    adapted.base_model.model.model.layers[1].self_attn.indexer.modules_to_save["default"].wk.bias.fill_(3)
    save_indexers(adapted, tmp_path)
    assert (load_indexers(build("llama"), tmp_path).model.layers[1].self_attn.indexer.wk.bias == 3).all()
    with pytest.raises(ValueError, match=r"indexer\.wk is adapted"):
        save_indexers(peft.get_peft_model(ours("llama"), peft.LoraConfig(target_modules=["wk"])), tmp_path)


def tuned():
    model = build("qwen3")
    model.model.layers[1].self_attn.k_proj.weight.mul_(1.02)
    return model


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: build("llama"), "whose model_type is 'qwen3'; this model's is 'llama'"),
        (lambda: build("qwen3", num_hidden_layers=3), "whose num_hidden_layers is 2; this model's is 3"),
        (tuned, "this model has other weights in 1.k_proj"),
        (lambda: copy.deepcopy(with_indexers("qwen3")), "has indexers already"),
    ],
)
def test_another_base_is_refused_and_left_as_it_was(folder, other, message):
    before = list((model := other()).state_dict())
    with pytest.raises(ValueError, match=message):
        load_indexers(model, folder)
    assert list(model.state_dict()) == before


def with_metadata(path, old, new):
    with safe_open(path, "pt") as file:
        metadata = {
            name: new if text == old else text.replace(f'"k": {old}', new) for name, text in file.metadata().items()
        }
    save_file({name: one.clone() for name, one in load_file(path).items()}, path, metadata)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated or damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9] + bytes(9)), "its checksum is wrong"),
        (lambda path: with_metadata(path, "8", '"k": 9'), "its checksum is wrong"),
        (lambda path: with_metadata(path, "1", "2"), "has version 2, and this keysieve reads 1"),
        (lambda path: save_file({"x": torch.zeros(1)}, path), "holds no indexers"),
        (Path.unlink, "has no indexers.safetensors"),
    ],
)
def test_a_damaged_file_is_refused(folder, damage, message):
    damage(folder / FILE)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_indexers(build("qwen3"), folder)


def test_a_failed_save_keeps_the_earlier_file(folder):
    before, model = shutil.copy(folder / FILE, folder.parent), copy.deepcopy(with_indexers("qwen3"))
    model.model.layers[1].self_attn.indexer.wq.bias[3] = torch.nan
    with pytest.raises(ValueError, match="layer 1's indexer holds NaN"):
        save_indexers(model, folder)
    assert (folder / FILE).read_bytes() == Path(before).read_bytes()


def patterned(model):
    """Weights that depend on no generator, and so on no release."""
    for name, weight in model.named_parameters():
        weight.copy_((torch.arange(weight.numel()) * (len(name) + 0.5)).sin().view(weight.shape) / 4)
    return model


def test_a_file_of_version_1_selects_what_it_did():
    model = load_indexers(patterned(build("llama")), Path(__file__).with_name("indexers-1"))
    with record(model) as chosen:
        model(torch.arange(2, 26)[None])
    assert chosen[1][0, -2:].tolist() == [[0, 3, 9, 15, 16, 22], [0, 1, 7, 13, 20, 23]]
