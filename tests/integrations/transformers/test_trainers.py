"""Steps of the real `Trainer` and of TRL's trainers, against the stock model's and the indexers' own gradient."""

import copy
import functools
import runpy

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from keysieve.integrations.transformers import add_indexers, enable, indexer_losses, record, split_selections
from keysieve.integrations.transformers.patch import _Patch, patches_of
from tests.integrations.transformers.models import (
    M3,
    V4,
    V32,
    VOCABULARY,
    assert_same_gradients,
    build,
    gradients,
    ours,
    prompts,
    stock,
)
from tests.integrations.transformers.test_replay import with_other_indexers
from tests.processes import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
LENGTHS, IGNORED = (24, 24, 15, 9), (4, 16, 1, 2)
SEQUENCES = [ids[:length].tolist() for ids, length in zip(prompts(*[24] * 4)["input_ids"], LENGTHS, strict=True)]
EXAMPLES = [{"input_ids": ids, "labels": [-100] * n + ids[n:]} for ids, n in zip(SEQUENCES, IGNORED, strict=True)]


@pytest.fixture
def trl():
    return pytest.importorskip("trl")


@functools.cache
def tokenizer():
    """From 2 on, token n is the word n."""
    words = Tokenizer(models.WordLevel({"pad": 0, "end": 1} | {str(n): n for n in range(2, VOCABULARY)}, "pad"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")


def text(ids):
    return " ".join(map(str, ids)) + " "


def data_set(rows):
    return pytest.importorskip("datasets").Dataset.from_list(rows)


def one_step(folder, size, accumulated, **options):
    """Of plain SGD at a rate of 1 with no clipping, so that the weights move by their gradient."""
    options |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulated, "max_steps": 1}
    options |= {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "use_cpu": True, "bf16": False}
    return options | {"output_dir": folder, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}


def stepped(trainer):
    """The gradients of the trainer's step: the rest of the model's, and the indexers'. Then the loss that it logs."""
    found = {}
    trainer.create_optimizer().register_step_pre_hook(
        lambda *_: found.update(
            {name: one.grad.clone() for name, one in trainer.model.named_parameters() if one.grad is not None}
        )
    )
    loss = trainer.train().training_loss
    return *({name: one for name, one in found.items() if ("indexer" in name) == side} for side in (False, True)), loss


def taught(sequences, family=V32, stage="sparse", lines_alike=False):
    """The indexers' gradient and loss, as the mean over all of these tokens, from a call for each sequence."""
    model, total = ours(family, indexer_loss=stage).train(), 0
    for ids in sequences:
        model(torch.tensor([ids]))
        share = 1 / len(sequences) if lines_alike else len(ids) / sum(map(len, sequences))
        total = total + share * sum(indexer_losses(model).values())
    return gradients(model, total), total.item()


def only_indexers(model):
    for name, weight in model.named_parameters():
        weight.requires_grad_("indexer" in name)
    return model


def plain_trainer(model, folder, size, accumulated, kind=transformers.Trainer, collator=None, rows=EXAMPLES, **options):
    arguments = transformers.TrainingArguments(**one_step(folder, size, accumulated, **options))
    return kind(model, arguments, collator or transformers.DataCollatorForSeq2Seq(tokenizer()), rows)


@pytest.mark.parametrize(
    "options",
    [{}, {"label_smoothing_factor": 0.1}, {"collator": transformers.DataCollatorWithFlattening()}],
    ids=["padded", "smoothed", "packed"],
)
def test_a_trainers_step_does_not_depend_on_how_its_batch_is_split(tmp_path, options):
    wanted, none, stock_loss = stepped(plain_trainer(copy.deepcopy(stock(V32)), tmp_path, 1, 4, **options))
    indexers, own_loss = taught(SEQUENCES)
    assert not none
    for split in ((4, 1), (1, 4)):
        model = ours(V32, indexer_loss="sparse")
        trainer = plain_trainer(model, tmp_path, *split, gradient_checkpointing=True, logging_steps=1, **options)
        rest, got, loss = stepped(trainer)
        assert trainer.state.log_history[0]["indexer_loss"] == pytest.approx(own_loss, rel=1e-5)
        assert_same_gradients(rest, wanted, 1e-3)
        assert_same_gradients(got, indexers)
        assert loss == pytest.approx(stock_loss + own_loss, rel=1e-5)


@pytest.mark.newest_only
def test_a_trainer_that_adds_the_losses_itself_teaches_once(tmp_path):
    class Adding(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(inputs["input_ids"], inputs["attention_mask"]).logits.mean() + 2 * indexer_losses(model)[1]

    _, got, _ = stepped(plain_trainer(ours(V32, indexer_loss="sparse"), tmp_path, 4, 1, Adding))
    wanted = {name: one * (2 if ".1." in name else 1) for name, one in taught(SEQUENCES)[0].items()}
    assert_same_gradients(got, wanted)


@pytest.mark.newest_only
def test_a_trainer_scales_the_indexers_loss_with_its_own(tmp_path):
    """As it does in fp16."""
    trainer = plain_trainer(ours(V32, indexer_loss="sparse"), tmp_path, 2, 2, label_smoothing_factor=0.1)
    trainer.accelerator.backward = lambda loss: (1024 * loss).backward()
    assert_same_gradients(stepped(trainer)[1], {name: 1024 * one for name, one in taught(SEQUENCES)[0].items()})


@pytest.mark.newest_only
def test_a_trainer_raises_if_a_lora_leaves_every_indexer_frozen(tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(build(V32), peft.LoraConfig(target_modules=["q_b_proj"], task_type="CAUSAL_LM"))
    with pytest.raises(RuntimeError, match="every indexer is frozen"):
        plain_trainer(enable(model, indexer_loss="sparse"), tmp_path, 4, 1).train()


def sft(trl, model, folder, size, accumulated, rows=EXAMPLES, **options):
    arguments = trl.SFTConfig(**one_step(folder, size, accumulated, **options))
    return trl.SFTTrainer(model, arguments, train_dataset=data_set(rows), processing_class=tokenizer())


@pytest.mark.parametrize(
    ("family", "split", "options"),
    [
        (V32, (1, 4), {}),
        (V32, (2, 2), {"label_smoothing_factor": 0.1}),
        (V32, (2, 2), {"padding_free": True, "max_length": None}),
        (V4, (1, 2), {"packing": True, "max_length": 39}),
        (M3, (2, 1), {"packing": True, "max_length": 39}),
    ],
    ids=str,
)
@pytest.mark.newest_only
def test_sft(trl, tmp_path, family, split, options):
    """The stock model gets one sequence at a time. Two lines of 39 take all four."""
    smoothing = {"label_smoothing_factor": options.get("label_smoothing_factor", 0.0), "router_aux_loss_coef": 0.0}
    wanted, _, stock_loss = stepped(sft(trl, copy.deepcopy(stock(family)), tmp_path, 1, 4, **smoothing))
    model, (indexers, own_loss) = ours(family, indexer_loss="sparse"), taught(SEQUENCES, family)
    rest, got, loss = stepped(sft(trl, model, tmp_path, *split, **smoothing | options))
    assert_same_gradients(rest, wanted, 1e-3)
    assert_same_gradients(got, indexers)
    assert loss == pytest.approx(stock_loss + own_loss, rel=1e-5)


@pytest.mark.newest_only
def test_sft_warms_up_the_indexers_of_a_frozen_model(trl, tmp_path):
    rest, got, _ = stepped(sft(trl, only_indexers(ours(V32, indexer_loss="warm-up")), tmp_path, 2, 2))
    assert not rest
    assert_same_gradients(got, taught(SEQUENCES, stage="warm-up")[0])


@pytest.mark.newest_only
def test_dpo(trl, tmp_path):
    pairs = [(ids[:5], ids[5:], ids[:2:-1]) for ids in SEQUENCES]
    rows = data_set([dict(zip(("prompt", "chosen", "rejected"), map(text, pair), strict=True)) for pair in pairs])

    def step(model, *split):
        arguments, reference = trl.DPOConfig(**one_step(tmp_path, *split)), copy.deepcopy(stock(V32))
        return stepped(trl.DPOTrainer(model, reference, arguments, train_dataset=rows, processing_class=tokenizer()))

    (wanted, _, _), (rest, got, _) = step(copy.deepcopy(stock(V32)), 4, 1), step(ours(V32, indexer_loss="sparse"), 1, 4)
    assert_same_gradients(rest, wanted, 1e-3)
    assert_same_gradients(got, taught([[*prompt, *end, 1] for prompt, *ends in pairs for end in ends])[0])


@pytest.mark.parametrize("stage", ["sparse", "warm-up"])
@pytest.mark.newest_only
def test_grpo(trl, tmp_path, stage):
    rows, rollouts = data_set([{"prompt": text(ids)} for ids in SEQUENCES[2:]]), []

    def reward(prompts, completion_ids, **_):
        rollouts[:] = [[*map(int, prompt.split()), *ids] for prompt, ids in zip(prompts, completion_ids, strict=True)]
        return [float(sum(ids)) for ids in completion_ids]

    def step(model):
        arguments = trl.GRPOConfig(**one_step(tmp_path, 2, 2, num_generations=2, max_completion_length=4))
        return stepped(trl.GRPOTrainer(model, reward, arguments, train_dataset=rows, processing_class=tokenizer()))

    model = ours(V32, indexer_loss=stage)
    rest, got, _ = step(only_indexers(model) if stage == "warm-up" else model)
    assert_same_gradients(got, taught(rollouts, stage=stage, lines_alike=True)[0])
    if stage == "sparse":
        assert_same_gradients(rest, step(copy.deepcopy(stock(V32)))[0], 1e-3)


@functools.cache
def recorded_examples():
    model, inputs = ours(V32), tokenizer().pad({"input_ids": SEQUENCES}, return_tensors="pt")
    with record(model) as selections, torch.no_grad():
        model(**inputs)
    own = split_selections(selections, inputs["attention_mask"])
    return [example | {"selections": one.tolist()} for example, one in zip(EXAMPLES, own, strict=True)]


@pytest.mark.parametrize(
    "options", [{}, {"collator": transformers.DataCollatorWithFlattening()}], ids=["padded", "packed"]
)
def test_a_trainer_replays_a_data_sets_selections(tmp_path, options):
    wanted = stepped(plain_trainer(ours(V32), tmp_path, 2, 2, **options))[0]
    trainer = plain_trainer(with_other_indexers(V32), tmp_path, 2, 2, rows=recorded_examples(), **options)
    before = trainer.evaluate(recorded_examples())["eval_loss"]
    assert before == pytest.approx(plain_trainer(ours(V32), tmp_path, 2, 2, **options).evaluate(EXAMPLES)["eval_loss"])
    assert_same_gradients(stepped(trainer)[0], wanted)


@pytest.mark.parametrize(
    "options", [{"max_length": 20}, {"padding_free": True, "max_length": None, "pad_to_multiple_of": 32}], ids=str
)
@pytest.mark.newest_only
def test_so_does_sft(trl, tmp_path, options):
    wanted = stepped(sft(trl, ours(V32), tmp_path, 2, 2, **options))[0]
    assert_same_gradients(
        stepped(sft(trl, with_other_indexers(V32), tmp_path, 2, 2, recorded_examples(), **options))[0], wanted
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"packing": True}, "dropped the selections column"),
        ({"truncation_mode": "keep_end"}, "selections for 24 tokens"),
    ],
)
@pytest.mark.newest_only
def test_a_column_that_sft_would_lose_or_shift_is_refused(trl, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        sft(trl, ours(V32), tmp_path, 4, 1, recorded_examples(), max_length=20, **options).train()


@pytest.mark.parametrize("family", [M3, "dense"])
@pytest.mark.newest_only
def test_the_reference_model_that_trl_builds_starts_with_no_divergence(trl, tmp_path, family):
    """The prompts are padded, from which the stock M3 would cut its blocks."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    dense = transformers.LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.3, **sizes)
    (transformers.LlamaForCausalLM(dense) if family == "dense" else stock(family)).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    enable(add_indexers(model, k=4, dim=16) if family == "dense" else model, batch_invariant=True)
    options = one_step(tmp_path, 4, 1, num_generations=2, max_completion_length=3, beta=0.1, logging_steps=1)
    rows = data_set([{"prompt": text(ids)} for ids in SEQUENCES[1:3]])
    trainer = trl.GRPOTrainer(
        model, lambda prompts, **_: [0.0] * len(prompts), trl.GRPOConfig(**options), rows, processing_class=tokenizer()
    )
    trainer.train()
    assert patches_of(trainer.ref_model)[0].options.batch_invariant
    assert trainer.state.log_history[0]["kl"] < 1e-9


@pytest.mark.newest_only
def test_the_grpo_example_trains_on_its_rollouts_selections(trl, monkeypatch):
    replayed, replaying = [], _Patch._replaying
    monkeypatch.setattr(_Patch, "_replaying", lambda *given: replayed.append(given[1].is_training) or replaying(*given))
    (logged,) = runpy.run_path(str(ROOT / "examples" / "grpo.py"))["main"](steps=1)
    assert replayed == [True, True]
    assert logged["indexer_loss"] > 0
