"""`keysieve retrofit`, `evaluate` and `trace`, on small random models and on a real one."""

import gzip
import json
import os
import socket
from pydoc_data.topics import topics

import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from keysieve.integrations.transformers import add_indexers
from keysieve.integrations.transformers.dense.saved import FILE
from keysieve.integrations.transformers.retrofit import train
from keysieve.integrations.transformers.retrofit.evaluate import evaluate
from keysieve.integrations.transformers.retrofit.text import Text, read_text
from keysieve.testing.outcome import InputError
from tests.cli.test_cli import keysieve
from tests.integrations.transformers.test_dense import build
from tests.processes import output_of, python

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MANUAL = "\n".join(topics.values())
SMALL = ["--k", 16, "--context", 96, "--tokens", 6 * 96, "--cpu"]


@pytest.fixture(scope="module")
def tokenizer():
    """A token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({one: n for n, one in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner)


@pytest.fixture(scope="module")
def given(tmp_path_factory, tokenizer):
    """A model, a text, and indexers from those."""
    folder = tmp_path_factory.mktemp("given")
    model, text, indexers = folder / "model", folder / "manual.txt", folder / "indexers"
    for part in (build("llama", initializer_range=0.2), tokenizer):
        part.save_pretrained(model)
    text.write_text(MANUAL[:9000], "utf-8")
    result = keysieve("retrofit", model, "--text", text, "--out", indexers, *SMALL)
    assert result.exit_code == 0, result.output
    assert "Step 6 of 6: loss" in result.stderr
    assert "A window with 4 sinks" in result.stdout
    return model, text, indexers


def test_evaluate_gives_json_and_a_picture(given, tmp_path):
    model, text, indexers = given
    result = keysieve(
        "evaluate", model, indexers, "--text", text, "--windows=2", "--json", "--plot", tmp_path / "a.png", "--cpu"
    )
    found = json.loads(result.stdout)
    assert (found["context"], found["windows"], found["recipe"]["k"]) == (128, 2, 16)
    for layer in ("0", "1"):
        masses = [found["methods"][name]["mass_kept"][layer] for name in ("dense", "best", "keysieve", "window")]
        assert masses == sorted(set(masses), reverse=True)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_run_takes_a_trace_and_keeps_more_than_a_window_would(given, tmp_path):
    (model, text, indexers), out = given, tmp_path / "layer.safetensors"
    for _ in range(2):  # it replaces its own
        result = keysieve("trace", model, indexers, "--text", text, "--layer=1", "--queries=9", "--out", out, "--cpu")
        assert result.exit_code == 0, result.output
    whole, some = (json.loads(keysieve("run", out, "--k", k, "--json", "--cpu").stdout) for k in (128, 16))
    assert (whole["scale"], load_file(out)["index_q"].shape) == (0.25, (9, 4, 128))
    assert whole["dense_error"] < 0.02
    assert some["mass_kept"] > 0.6


def test_an_interrupted_run_resumes_to_the_same_weights(given, tmp_path, monkeypatch):
    (model, text, indexers), step = given, train.Training._step
    command = ["retrofit", model, "--text", text, "--out", tmp_path, *SMALL]

    def interrupted(training):
        if training.done == 3:
            raise KeyboardInterrupt
        return step(training)

    with monkeypatch.context() as patch:
        patch.setattr(train, "CHECKPOINT_SECONDS", 0)
        patch.setattr(train.Training, "_step", interrupted)
        assert keysieve(*command).exit_code
    assert "with another model, text or settings" in keysieve(*command, "--k", 24).stderr
    assert "Resuming after step 3" in keysieve(*command).stderr
    assert os.listdir(tmp_path) == [FILE]
    torch.testing.assert_close(load_file(tmp_path / FILE), load_file(indexers / FILE), rtol=0, atol=0)


@pytest.mark.slow
def test_two_processes_share_the_steps(given, tmp_path):
    model, text, _ = given
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
    command = list(map(str, ["-m", "keysieve", "retrofit", model, "--text", text, "--out", tmp_path, *SMALL]))
    ranks = [python(*command, RANK=rank, LOCAL_RANK=rank, OMP_NUM_THREADS="1", **shared) for rank in "01"]
    first, second = map(output_of, ranks)
    assert ("Perplexity" in first, "Perplexity" in second) == (True, False)
    alone, together = load_file(given[2] / FILE)["1.wk.weight"], load_file(tmp_path / FILE)["1.wk.weight"]
    assert 0 < (alone - together).norm() < 0.2 * alone.norm()


@pytest.mark.parametrize(
    ("name", "changes"),
    [("llama", {}), ("qwen3", {}), ("glm4", {}), ("gemma3_text", {}), ("smollm3", {"no_rope_layers": [0, 1]})],
)
def test_the_start_is_near_the_best_keys_however_a_model_rotates(name, changes, tmp_path):
    model = add_indexers(build(name, initializer_range=0.2, **changes), k=16, first=0, local=0, dim=40)
    text = Text(torch.randint(2, 256, (4000,), dtype=torch.int32), torch.zeros(0, dtype=torch.int32))
    training = train.Training(model.model, text, 0, 128, tmp_path)
    training.begin(int)
    training.finish()
    found = evaluate(model, text.spread(1, 256), int).methods
    for layer, best in found["best"].mass_kept.items():
        window = found["window"].mass_kept[layer]
        assert found["keysieve"].mass_kept[layer] - window > 0.7 * (best - window)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["--context", 9000], "--context is 9,000; with k = 16 this model takes 64 to 2,048"),
        (["--k", 2048], "takes only 2,048 tokens; give a smaller --k"),
        (["--context", 2048, "--text", "SHORT"], "--text has 5 tokens, and this --context takes at least 4,096"),
        (["--out", "TAKEN"], "which has indexers already"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(given, tmp_path, changes, message):
    (model, text, indexers), short = given, tmp_path / "short.txt"
    short.write_text("Short")
    texts = [] if "SHORT" in changes else ["--text", text]
    changes = [{"SHORT": short, "TAKEN": indexers}.get(one, one) for one in changes]
    result = keysieve("retrofit", model, *texts, "--out", tmp_path / "out", *SMALL, *changes)
    assert (result.exit_code, os.listdir(tmp_path)) == (2, ["short.txt"])
    assert message in result.stderr


def test_a_trace_overwrites_nothing_else_and_takes_a_layer_with_an_indexer(given, tmp_path):
    model, text, indexers = given
    command = ["trace", model, indexers, "--text", text, "--cpu"]
    assert "which holds other data" in keysieve(*command, "--layer=1", "--out", indexers / FILE).stderr
    assert (
        "--layer is 2; it takes one with an indexer: 0, 1"
        in keysieve(*command, "--layer=2", "--out", tmp_path / "a").stderr
    )


def read(tokenizer, *sources, column="text", most=1000):
    return tokenizer.decode(read_text(list(map(str, sources)), column, tokenizer, 1, most, int).tokens)


def test_files_as_people_save_them_give_the_same_text(tokenizer, tmp_path):
    documents = ["Zwölf\nKämpfer. ", "Zwei"]
    lines = [json.dumps({"id": 1, "text": one}, ensure_ascii=False) for one in (documents[0], None, "", documents[1])]
    (tmp_path / "a [1].TXT").write_bytes(("\ufeff" + "".join(documents).replace("\n", "\r\n")).encode())
    (tmp_path / "b*.jsonl").write_bytes(("\ufeff" + "\r\n".join(lines) + "\r\n\r\n").encode())
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    pyarrow.parquet.write_table(pyarrow.table({"text": documents}), tmp_path / "c.parquet")
    assert [read(tokenizer, path) for path in sorted(tmp_path.iterdir())] == ["".join(documents)] * 4
    for name, content in {"empty.md": b"", ".hidden.txt": b"x", "picture.png": b"\xff", "settings.json": b"{}"}.items():
        (tmp_path / name).write_bytes(content)
    assert read(tokenizer, tmp_path) == "".join(documents) * 4
    assert read(tokenizer, tmp_path, most=3) == "Zw\ufffd"


def test_what_cannot_be_read_is_named(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "old.txt").write_bytes("Kämpfer".encode("cp1252"))
    (tmp_path / "chat.jsonl").write_text('{"content": "Hi"}\n')
    (tmp_path / "bare").mkdir()
    for name, message in {
        "old.txt": "old.txt cannot be read: 'utf-8' codec",
        "chat.jsonl": r"has no column 'text' of text; --column takes one of \['content'\]",
        "bare": "a folder with no text",
        "missing.txt": "missing.txt is no file or folder",
    }.items():
        with pytest.raises(InputError, match=message):
            read(tokenizer, tmp_path / name)
    assert read(tokenizer, tmp_path / "chat.jsonl", column="content") == "Hi"


def test_a_few_steps_on_a_real_model_beat_the_window(tmp_path):
    try:
        huggingface_hub.hf_hub_download(REAL, "config.json")
    except OSError:
        if os.environ.get("KEYSIEVE_TEST_DOWNLOADS"):
            raise
        pytest.skip(f"{REAL} cannot be downloaded")
    (tmp_path / "manual.txt").write_text(MANUAL, "utf-8")
    sizes = ["--k", 32, "--context", 192, "--tokens", 3 * 192]
    result = keysieve("retrofit", REAL, "--text", tmp_path / "manual.txt", "--out", tmp_path / "out", *sizes, "--cpu")
    rows = {line.split()[0]: line.split()[-5:] for line in result.stdout.splitlines()}
    (_, over, mass, _, copied), (_, window_over, window_mass, _, window_copied) = (
        [float(figure.rstrip("%")) for figure in rows[name]] for name in ("keysieve", "A")
    )
    assert over < window_over / 3
    assert mass > window_mass + 0.05
    assert copied > window_copied + 50
